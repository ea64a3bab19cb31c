"""Emits the one wgmma instruction that a kernel needs. Its register list cannot be a template."""

from collections.abc import Sequence

_PTX_TYPES = {
    "float16": "f16",
    "bfloat16": "bf16",
    "float32": "tf32",
    "int8": "s8",
    "uint8": "u8",
    "bool": "u8",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
}


def wgmma_struct(
    dtypes: Sequence[str], columns: int, a_k_major: bool | None, b_k_major: bool
) -> str:
    """`struct TileWgmma`, whose `issue` adds 32 bytes of k to 64 x `columns` 32-bit sums.

    If `a_k_major` is None, a comes from registers.
    """
    count = columns // 2
    kind, b_kind = (_PTX_TYPES[dtype] for dtype in dtypes)
    if kind.endswith("8"):  # without .satfinite these sums wrap around
        sum_type, constraint, shape, modifiers = "u32", "r", "k32.s32", ""
    elif kind in ("e4m3", "e5m2"):
        sum_type, constraint, shape, modifiers = "float", "f", "k32.f32", ", 1, 1"
    elif kind == "tf32":
        sum_type, constraint, shape, modifiers = "float", "f", "k8.f32", ", 1, 1"
    else:
        sum_type, constraint, shape = "float", "f", "k16.f32"
        transposed = (not x for x in (a_k_major, b_k_major) if x is not None)
        modifiers = ", 1, 1" + "".join(f", {x:d}" for x in transposed)
    registers = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+{constraint}"(sums[{index}])' for index in range(count))
    parameter, a, words = "u64 a", f"%{count + 2}", '"l"(a)'
    if a_k_major is None:
        parameter, a = (
            "const u32 (&a)[4]",
            "{" + ", ".join(f"%{count + x}" for x in range(2, 6)) + "}",
        )
        words = ", ".join(f'"r"(a[{index}])' for index in range(4))
    return f"""struct TileWgmma {{
  using Sum = {sum_type};
  static void issue(Sum (&sums)[{count}], {parameter}, u64 b, bool accumulate) {{
    asm volatile(
        "{{ .reg .pred p; setp.ne.u32 p, %{count + 1}, 0;"
        "wgmma.mma_async.sync.aligned.m64n{columns}{shape}.{kind}.{b_kind} {{{registers}}},"
        "{a}, %{count}, p{modifiers}; }}"
        : {sums} : "l"(b), "r"(u32{{accumulate}}), {words});
  }}
}};"""
