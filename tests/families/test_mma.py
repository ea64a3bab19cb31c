"""The tilings, layouts and edges that are particular to `mma`."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import check
from ragged_support import check_ragged
from support import (
    TRANSPOSES,
    assert_same,
    check_einsum,
    check_gemm,
    check_matmul,
    dtypes_of,
    gaussian,
    in_turn,
    integers,
    matmul_on,
    run_poisoned,
    widened,
)

import jax_gemm
from jax_gemm.families.mma_loop.tiling import DEPTHS, TILES

pytestmark = pytest.mark.gpu
each_tiling = pytest.mark.parametrize("turn", range(len(TILES) * len(DEPTHS)))
needs_float64 = pytest.mark.skipif(
    "float64" not in dtypes_of("mma"), reason="needs float64 tensor cores"
)


@each_tiling
def test_every_tiling(turn):
    for offset, n in enumerate((584, 587)):
        out_dtype = "float32" if (turn + offset) % 3 == 0 else None
        transposed = TRANSPOSES[(turn // 2 + 2 * offset) % 4]
        check_matmul(
            in_turn("mma", turn), (2, 300, 328), (2, 328, n), "bfloat16", transposed, out_dtype
        )


@each_tiling
def test_every_tiling_in_the_other_types_and_with_scaling(turn):
    tiled, n = in_turn("mma", turn), (528, 531)[turn // 2 % 2]
    check_matmul(tiled, (300, 656), (656, n), "int8", "b", (None, "int32")[turn % 3 == 0])
    check_matmul(tiled, (300, 164), (164, n), "float32", TRANSPOSES[turn // 2 % 4])
    check_gemm(tiled, (300, 72), (72, n), "float16", c_dtype=("float16", "float32")[turn % 3 == 0])


@needs_float64
@pytest.mark.parametrize("planned_for", [None, "sm_80"])  # which has an instruction of its own
@pytest.mark.parametrize("turn", range(14))
def test_every_tiling_in_float64(turn, planned_for):
    tiled, n = in_turn("mma", turn, planned_for=planned_for), (264, 267)[turn % 3 == 0]
    check_matmul(tiled, (200, 82), (82, n), "float64", TRANSPOSES[turn // 2 % 4])
    check_gemm(tiled, (200, 20), (20, n), "float64")


@pytest.mark.parametrize("transposed", TRANSPOSES)
@pytest.mark.parametrize(
    ("dtype", "step"),
    [
        *itertools.product(["bfloat16"], (1, 2, 4)),
        *itertools.product(["int8"], (1, 2, 4)),
        ("float32", 1),
        pytest.param("float64", 1, marks=needs_float64),
    ],
)
def test_lines_at_every_alignment_are_read_in_place(dtype, step, transposed):
    m, n, k = (size + step for size in (144, 272, 208))
    stored = "b" if dtype == "int8" else transposed  # or they would be copied in any case
    tiled = in_turn("mma", 3 * TRANSPOSES.index(transposed) + step, in_place=True)
    check_matmul(tiled, (2, m, k), (2, k, n), dtype, stored)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8", "float32"])
@pytest.mark.parametrize("n", [2, 3, 12, 31, 258, 260])
def test_rows_of_the_result_at_every_misalignment(n, dtype):
    check_matmul("mma", (3, 37, 16), (3, 16, n), dtype)


@pytest.mark.parametrize(
    "subscripts",
    ["mk,xkn->xmn", "mxk,kxn->mxn", "wxzmk,wykn->xwyzmn", "xmk,xkn->mn", "mkx,knx->mnx"],
)
def test_batch_layouts(subscripts):
    sizes = {"w": 2, "x": 3, "y": 4, "z": 5, "m": 72, "n": 136, "k": 80}
    check_einsum("mma", subscripts, sizes, "bfloat16")


@pytest.mark.parametrize(("m", "n", "k", "transposed"), [(16, 72, 9000, ""), (70, 31, 5001, "a")])
def test_a_long_sum_is_shared_among_blocks(m, n, k, transposed):
    shared = in_turn("mma", m, shares_sums=True)
    check_matmul(shared, (2, m, k), (2, k, n), "bfloat16", transposed)
    check_gemm(shared, (2, m, k), (2, k, n), "float16", c_dtype="float32")


@pytest.mark.parametrize(("k", "in_place"), [(72, False), (73, False), (73, True), (74, True)])
def test_a_tail_in_k_does_not_read_the_next_line(k, in_place):
    a, b = np.ones((2, 2, k, k), jnp.bfloat16)
    a[1] = b[1] = a[0, 1::2] = np.nan
    product = run_poisoned(matmul_on(in_turn("mma", 0, in_place=in_place)), a, b)
    assert (product[0, ::2] == k).all()


def test_float32_is_rounded_to_tf32_and_keeps_its_special_values():
    a, b = gaussian((131, 200), positive=True), gaussian((200, 75), seed=1, positive=True)
    ratios = widened(run_poisoned(matmul_on("mma"), a, b)) / (widened(a) @ widened(b))
    assert abs(ratios - 1).max() < 2.0**-10 and abs(ratios.mean() - 1) < 1e-4  # truncated: 7e-4
    a[3, 5], a[4, 6] = np.inf, np.uint32(0x7FFFFFFF).view("float32")
    product = run_poisoned(matmul_on("mma"), a, b)
    assert (product[3] == np.inf).all() and np.isnan(product[4]).all()
    assert np.isfinite(product[5:]).all()


@each_tiling
def test_every_tiling_of_a_gram_product(turn):
    dtype = ("bfloat16", "float32", "float16")[turn % 3]
    a = integers((2, 520 + turn // 2 % 2, 72), dtype)
    gram = functools.partial(jax_gemm.gram, implementation=in_turn("mma", turn))
    assert_same(run_poisoned(gram, a), (widened(a) @ widened(a).mT).astype(a.dtype))


@each_tiling
def test_every_tiling_of_ragged_products(turn):
    sizes = np.random.default_rng(turn).geometric(1 / 40, 40) * (np.arange(40) % 9 > 0)
    dtype, columns = ("bfloat16", "float32")[turn % 5 == 0], 264 + (turn % 4 == 3)
    check_ragged(in_turn("mma", turn), 1500, columns, 72, sizes, dtype, groups=37, offset=2)


@pytest.mark.parametrize("turn", range(0, 14, 2))
def test_the_tilings_of_a_gated_pair(turn):
    def gated(x, w, v, bias):
        left = x @ w + bias
        return jnp.maximum(left, 0) * (x @ v), left.astype("float32")

    shapes = (300, 16), (16, 520), (16, 520), (520,)
    operands = [integers(shape, "bfloat16", seed) for seed, shape in enumerate(shapes)]
    check(
        gated, *operands, implementation=in_turn("mma", turn + turn // 2 % 2), tolerance=0, fused=1
    )


@pytest.mark.heavy
@pytest.mark.parametrize("turn", [0, 7, 10, 11])
def test_a_large_product_repeats_bit_for_bit(turn):
    matmul = matmul_on(in_turn("mma", turn)._replace(multiprocessors=None))
    a, b = (
        jnp.asarray(gaussian((2304, 520), "bfloat16")),
        jnp.asarray(gaussian((520, 4352), "bfloat16")),
    )
    first = matmul(a, b)
    differs = jax.jit(lambda a, b, first: (matmul(a, b) != first).any())
    assert not any(jax.device_get([differs(a, b, first) for _ in range(1000)]))
