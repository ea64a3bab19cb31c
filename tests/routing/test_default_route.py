"""Where `implementation=None` leaves XLA. Each case stands for a measured win, tie or loss."""

import dataclasses

import jax
import pytest
from support import chosen, dense_problem, matmul_on, spec

import jax_gemm
from jax_gemm.model.device import CPU, TARGETS
from jax_gemm.model.region import Region
from jax_gemm.routing.choice import choose
from jax_gemm.routing.request import Request


def default(problem, device=TARGETS["sm_90"]):
    return choose(Region.alone(problem), device, Request(None)).name


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("complex64", 2, 2, 2, 2**22), "tiny"),
        (("complex64", 3, 3, 3, 2048), "tiny"),
        (("float64", 3, 3, 3, 2**21), "tiny"),
        (("bfloat16", 8, 8, 8, 2**20), "tiny"),
        (("float32", 3, 3, 3, 2**22), "tiny"),
        (("float32", 3, 6, 6, 2**16), "tiny"),
        (("float32", 2**24, 3, 3), "skinny"),
        (("int32", 2**24, 3, 3), "skinny"),
        (("complex64", 4, 2**24, 4), "skinny"),
        (("complex64", 16, 2**21, 16), "skinny"),
        (("complex64", 2, 4096, 2, 2**13), "skinny"),
        (("float64", 3, 3, 2**23, 1, "a"), "skinny"),
        (("bfloat16", 16, 16, 2**22, 1, "a"), "skinny"),
        (("float32", 4, 4, 2048, 4096), "skinny"),
        (("float32", 16, 16, 2**22, 1, "a"), "xla"),
        (("float32", 2**22, 8, 8), "xla"),  # a tie when timed
        (("float32", 8, 8192, 8192), "xla"),
        (("complex64", 8192, 1, 4096), "xla"),
        (("bfloat16", 16, 14336, 4096), "xla"),
        (("bfloat16", 64, 14336, 4096), "hopper"),
        (("float32", 2048, 2048, 2048), "xla"),
        (("float32", 4096, 4096, 4096), "split"),
        (("complex64", 2048, 2048, 2048), "split"),
        (("float32", 3, 3, 3, 2048), "xla"),
        (("float32", 32, 32, 32, 2**15), "xla"),
        (("float32", 8, 1, 8, 2**20), "xla"),
        (("float64", 2**20, 16, 16), "xla"),
        (("float32", 4096, 4096, 8), "xla"),
        (("bfloat16", 4097, 4097, 4097), "hopper"),
        (("bfloat16", 2048, 2048, 2044), "hopper"),
        (("float16", 8192, 50257, 768), "hopper"),
        (("bfloat16", 8192, 50257, 768, 1, "b"), "hopper"),
        (("bfloat16", 4096, 4096, 4096), "xla"),
        (("bfloat16", 4097, 4096, 4096), "xla"),
        (("bfloat16", 2048, 2044, 2048), "xla"),
        (("bfloat16", 16, 50257, 768), "xla"),
        (("bfloat16", 256, 256, 50257), "hopper"),
        (("float16", 3, 11474, 5591, 1, "ab"), "xla"),
        (("bfloat16", 11460, 1541, 36), "xla"),
        *(((dtype, 4096, 4096, 4096), "hopper") for dtype in ("int8", "uint8", "bool")),
        *(((dtype, 4096, 4096, 4096), "residue") for dtype in ("int16", "int32", "uint64")),
        (("int32", 4096, 4096, 128), "simt"),
        *((("float64", side, side, side), "residue") for side in (4096, 8192)),
        *((("complex128", side, side, side), "residue") for side in (2048, 4096)),
        (("float64", 2048, 2048, 2048), "xla"),
        (("float64", 8192, 8192, 256), "xla"),
        (("complex128", 1536, 1536, 1536), "xla"),  # it would win, but refused data would lose much
        (("int8", 4096, 4096, 4096, 1, "", "int32"), "xla"),
        (("uint8", 4096, 4096, 4096, 1, "", "int32"), "hopper"),
        (("int8", 512, 512, 512), "hopper"),
        (("int8", 64, 64, 64), "xla"),
        (("int8", 4096, 1, 4096), "xla"),
        (("int16", 4, 4, 4, 2**19), "tiny"),
        (("int16", 128, 128, 128), "xla"),
        (("int16", 8, 4096, 4096), "skinny"),
        (("int16", 8, 8, 512, 4096), "skinny"),
        (("int32", 128, 128, 128), "xla"),
        (("int32", 256, 256, 256), "residue"),
        (("int32", 8, 4096, 4096), "skinny"),
        (("int64", 64, 64, 65536), "skinny"),
    ],
    ids=str,
)
def test_on_hopper(shape, expected):
    assert default(dense_problem(*shape)) == expected


def test_float32_without_tf32_is_slow_in_xla_at_any_tiny_size():
    problem = dense_problem("float32", 32, 32, 32, 2**15)
    assert default(dataclasses.replace(problem, highest=True)) == "tiny"


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("float32", 1024, 1024, 1024), "split"),
        (("float32", 8192, 8192, 64), "split"),
        (("float32", 512, 512, 512, 64), "split"),
        (("float32", 65536, 256, 256), "split"),
        (("complex64", 4096, 4096, 4096), "split"),
        (("float32", 16, 16, 2**22, 1, "a"), "skinny"),
        (("float32", 512, 512, 512), "xla"),
        (("float32", 128, 128, 128, 2048), "xla"),
        (("float32", 512, 512, 16384), "split"),
        (("float32", 512, 512, 2**19, 1, "a"), "split"),
        (("float32", 128, 8192, 8192), "split"),
        (("float32", 9, 15903, 160, 2), "xla"),
        (("complex64", 1920, 7045, 46, 2, "ab"), "xla"),
    ],
    ids=str,
)
def test_at_highest(shape, expected):
    assert default(dataclasses.replace(dense_problem(*shape), highest=True)) == expected


@pytest.mark.parametrize(
    ("dtype", "shape", "precision", "expected"),
    [
        ("bfloat16", (4096, 16384), None, "hopper"),
        ("bfloat16", (256, 256), None, "hopper"),
        ("float32", (1024, 1024), None, "hopper"),
        ("float32", (4096, 64, 64), None, "hopper"),
        ("float32", (4096, 4096), "highest", "split"),
        ("float32", (1024, 1024), "highest", "split"),
        ("float32", (256, 256), "highest", "xla"),
        ("float32", (3, 2**22), None, "skinny"),
        ("float64", (2**15, 30, 30), None, "tiny"),
        ("float64", (4096, 4096), None, "residue"),
        ("float64", (4096, 256), None, "cublas"),
        ("float64", (256, 256), None, "xla"),
    ],
    ids=str,
)
def test_gram(target, dtype, shape, precision, expected):
    assert chosen(lambda a: jax_gemm.gram(a, precision=precision), spec(dtype, *shape)) == [
        expected
    ]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        (("complex64", 2, 2, 2, 2**22), "tiny"),
        (("float32", 8192, 1, 8192), "skinny"),
        (("float32", 2**24, 3, 3), "skinny"),
        (("bfloat16", 16, 14336, 4096), "hopper"),
        (("bfloat16", 16, 50257, 768), "skinny"),
        (("float32", 512, 512, 512), "cublas"),
        (("bfloat16", 4099, 4099, 64), "hopper"),
        (("float32", 8192, 8192, 8192), "split"),
    ],
    ids=str,
)
def test_native_takes_the_fastest_of_ours(shape, expected):
    request = Request("native")
    assert choose(Region.alone(dense_problem(*shape)), TARGETS["sm_90"], request).name == expected


def test_split_is_not_taken_where_copies_and_parts_together_take_too_much_memory(target):
    def product(a):
        return jax_gemm.einsum("kml,knl->mn", a, a, precision="highest")

    assert chosen(product, spec("float32", 256, 1024, 256)) == ["xla"]
    assert chosen(product, spec("float32", 64, 4096, 64)) == ["split"]


def test_an_unmeasured_gpu_keeps_only_the_wins_that_need_no_tuning():
    assert default(dense_problem("complex64", 3, 3, 3, 2**20), TARGETS["sm_86"]) == "tiny"
    assert default(dense_problem("float32", 3, 3, 3, 2**20), TARGETS["sm_86"]) == "xla"


@pytest.mark.parametrize(
    ("dtype", "expected"), [("int8", "mma"), ("bool", "mma"), ("int32", "residue")]
)
def test_large_integer_products_leave_xla_on_any_gpu(dtype, expected):
    assert default(dense_problem(dtype, 4096, 4096, 4096), TARGETS["sm_86"]) == expected


def test_counting_with_bools_is_not_the_int8_product_that_xla_is_fast_at(target):
    def count(x):
        return jax_gemm.matmul(x, x, preferred_element_type="int32")

    assert chosen(count, spec("bool", 4096, 4096)) == ["hopper"]


@pytest.mark.parametrize(
    ("dtype", "side", "beta", "donated", "expected"),
    [
        ("bfloat16", 4096, 0.5, True, "cublas"),
        ("bfloat16", 4096, 0.5, False, "hopper"),
        ("float32", 2048, 0.5, True, "cublas"),
        ("float32", 2048, 0.5, False, "xla"),
        ("float32", 2048, 1, True, "xla"),
        ("float32", 4096, 0.5, True, "split"),
        ("float32", 4096, 0.5, False, "split"),
        ("float32", 4096, 1, True, "split"),
        ("float32", 8192, 1, True, "split"),
        ("complex64", 1024, 0.5, True, "split"),
        ("float32", 512, 0.5, True, "xla"),
        ("complex128", 1024, 0.5, True, "xla"),
    ],
)
def test_gemm(target, dtype, side, beta, donated, expected):
    def gemm(a, c):
        return jax_gemm.gemm(a, a, c, alpha=2, beta=beta)

    x = spec(dtype, side, side)
    assert chosen(jax.jit(gemm, donate_argnums=1) if donated else gemm, x, x) == [expected]


@pytest.mark.parametrize(
    ("dtype", "sides", "pairs", "stack", "expected"),
    [
        ("float32", (32, 32, 32), 2**18, 4096, ["tiny", "simt"]),
        ("bfloat16", (1, 1408, 2048), 64, 64, ["skinny", "hopper"]),
        ("bfloat16", (512, 1024, 1024), 32, 8, ["hopper", "hopper"]),
        ("float32", (32, 32, 32), 2**14, 8, ["tiny", "xla"]),
        ("float32", (64, 64, 64), 2**12, 256, ["cublas", "xla"]),
        ("bfloat16", (32, 32, 32), 2**16, 4096, ["tiny"]),
        ("complex64", (4, 4, 4), 2**18, 512, ["tiny"]),
        ("float32", (3, 3, 3), 2**20, 4096, ["xla", "xla"]),
        ("bfloat16", (16, 16, 16), 2**17, 4096, ["tiny"]),
        ("bfloat16", (129, 127, 65), 2**11, 64, ["hopper"]),
        ("bfloat16", (1024, 1024, 8), 64, 16, ["xla"]),
        ("bfloat16", (1, 4096, 4096), 1024, 1, ["xla"]),
        ("bfloat16", (1, 4096, 16), 1024, 64, ["xla"]),
    ],
    ids=str,
)
def test_gather_matmul_and_its_gradient(target, dtype, sides, pairs, stack, expected):
    def both(a, b, index):
        result, pull_back = jax.vjp(lambda b: jax_gemm.gather_matmul(a, b, index, index), b)
        return result, pull_back(result)

    m, n, k = sides
    operands = spec(dtype, stack, m, k), spec(dtype, stack, k, n), spec("int32", pairs)
    assert chosen(both, *operands)[: len(expected)] == expected


@pytest.mark.parametrize(("k", "tiles"), [(4096, "128x256 tiles"), (256, "128x128 tiles")])
def test_a_gated_pair_takes_large_tiles_once_power_sets_its_pace(target, k, tiles):
    layer = jax_gemm.accelerate(lambda x, w, v: jax.nn.silu(x @ w) * (x @ v))
    x, w = spec("bfloat16", 8192, k), spec("bfloat16", k, 14336)
    assert tiles in str(jax_gemm.explain(layer)(x, w, w))


def test_the_cpu_stays_with_xla():
    assert default(dense_problem("complex64", 3, 3, 3, 2**20), CPU) == "xla"


@pytest.mark.parametrize("size", [2**31 - 1023, 2**44])
@pytest.mark.parametrize("axis", "mnk")
def test_sizes_past_the_stated_limit_are_refused_by_name_and_go_to_xla(target, axis, size):
    m, n, k = (size if name == axis else 513 for name in "mnk")
    operands = spec("float16", m, k), spec("float16", k, n)
    assert chosen(jax_gemm.matmul, *operands) == ["xla"]
    for name in ("hopper", "cutlass", "simt", "half"):
        with pytest.raises(ValueError, match=f"{name}.*at most {2**31 - 1024}"):
            chosen(matmul_on(name), *operands)
