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


def wgmma_struct(dtypes: Sequence[str], columns: int, a_k_major: bool, b_k_major: bool) -> str:
    """`struct TileWgmma`, whose `issue` adds 32 bytes of k to 64 x `columns` 32-bit sums."""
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
        modifiers = f", 1, 1, {int(not a_k_major)}, {int(not b_k_major)}"
    registers = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+{constraint}"(sums[{index}])' for index in range(count))
    return f"""struct TileWgmma {{
  using Sum = {sum_type};
  static void issue(Sum (&sums)[{count}], u64 a, u64 b, bool accumulate) {{
    asm volatile(
        "{{ .reg .pred p; setp.ne.u32 p, %{count + 2}, 0;"
        "wgmma.mma_async.sync.aligned.m64n{columns}{shape}.{kind}.{b_kind} {{{registers}}},"
        "%{count}, %{count + 1}, p{modifiers}; }}"
        : {sums} : "l"(a), "l"(b), "r"(u32{{accumulate}}));
  }}
}};"""
