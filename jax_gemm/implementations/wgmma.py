"""Emits the one wgmma instruction that a kernel needs. Its register list cannot be a template."""

_PTX_TYPES = {"float16": "f16", "bfloat16": "bf16"}


def wgmma_struct(dtype: str, columns: int, a_k_major: bool, b_k_major: bool) -> str:
    """`struct TileWgmma`, whose `issue` adds a 64 x `columns` x 16 product to float32 sums."""
    count = columns // 2
    kind = _PTX_TYPES[dtype]
    registers = ", ".join(f"%{index}" for index in range(count))
    sums = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    return f"""struct TileWgmma {{
  static void issue(float (&sums)[{count}], u64 a, u64 b, bool accumulate) {{
    asm volatile(
        "{{ .reg .pred p; setp.ne.u32 p, %{count + 2}, 0;"
        "wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{kind}.{kind} {{{registers}}},"
        "%{count}, %{count + 1}, p, 1, 1, {int(not a_k_major)}, {int(not b_k_major)}; }}"
        : {sums} : "l"(a), "l"(b), "r"(u32{{accumulate}}));
  }}
}};"""
