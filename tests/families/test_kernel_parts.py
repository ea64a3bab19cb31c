"""One small product through each part of each kernel family, for racecheck and initcheck.

Nothing fills the results or the scratch first, so that initcheck can tell what was never written.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import MARKS, assert_same_trees, integers, on_cpu

import jax_gemm
from jax_gemm.routing.request import Pinned


def plain(a, b, **options):
    return jax_gemm.matmul(a, b, precision="highest", **options)


def invariant(a, b, implementation):
    return plain(a, b, implementation=implementation, batch_invariant=implementation != "xla")


def transposed(a, b, **options):
    return jax_gemm.matmul(a.mT, b.mT, **options)


def batch_innermost(a, b, **options):
    return jax_gemm.einsum("mkx,knx->mnx", a, b, **options)


def gram(a, **options):
    return jax_gemm.gram(a, **options)


def gemm(a, b, c, **options):
    return jax_gemm.gemm(a, b, c, alpha=c.ravel()[0].real, beta=2, **options)


def with_gradients(product, a, b):
    result, pull_back = jax.vjp(product, a, b)
    return result, pull_back(jnp.sign(result))


def indexed(a, b, **options):
    product = functools.partial(jax_gemm.gather_matmul, **options)
    return with_gradients(lambda a, b: product(a, b, *np.int32([[2, 0, 2, 2], [1, 1, 0, 1]])), a, b)


def ragged(a, b, **options):
    sizes = np.int32([70, 0, 150])
    return with_gradients(lambda a, b: jax_gemm.ragged_dot(a, b, sizes, **options), a, b)


def gathered(a, b, **options):
    """With gate and up in one weight, and a permutation after them."""

    def layer(a, b):
        index = np.arange(230) * 7 % len(a)
        sums = jax.lax.ragged_dot(a[index], b, np.int32([70, 0, 150]))
        return (sums[:, ::2] - 2 * sums[:, 1::2])[jnp.argsort(index)]

    training = jax_gemm.accelerate(functools.partial(with_gradients, layer), **options)
    return training(jnp.sign(a), jnp.sign(b))


def chain(a, b, **options):
    return jax_gemm.accelerate(lambda a, b: a @ b @ a.mT + b, **options)(a, b)


def gated(a, b, c, **options):
    return jax_gemm.accelerate(lambda: jnp.maximum(a @ b, 0) * jnp.sign(a @ c), **options)()


def reduced(a, b, **options):
    def rows():
        product = jnp.matmul(a, b, precision="highest", preferred_element_type="float32")
        return (product + b[0]).argmin(1), product.sum(1)

    return jax_gemm.accelerate(rows, **options)()


def in_codes(array, dtype, group):
    """Scales of 1 and 2, in groups along the first axis."""
    scales = 1 + (array[::group] > 0).astype(array.dtype)
    return jax_gemm.Quantized(array.astype(dtype), scales)


def int4_weights(a, b, **options):
    return with_gradients(lambda a, _: jax_gemm.matmul(a, in_codes(b, "int4", 32), **options), a, b)


def fp8_blocks(a, b, **options):
    return jax_gemm.einsum(
        "km,kn->mn", *(in_codes(x, "float8_e4m3fn", 128) for x in (a, b)), **options
    )


def graded(a, b, **options):
    scales = np.exp2(np.linspace(-40, 40, len(b)).round(), dtype="float32")
    return plain(a * scales, b / scales[:, None], **options)


def infinite(a, b, **options):
    return plain(a.at[::2, 0].set(np.inf), b, **options)


def square(m, n, k, *batch):
    return [(*batch, m, k), (*batch, k, n)]


# The implementation, the function, its type and operands, and words from the plan.
PARTS = [
    ("naive", plain, "float32", square(9, 7, 5, 3), ""),
    ("tiny", plain, "int16", square(3, 3, 3, 701), "register tiles"),
    ("tiny", plain, "bfloat16", square(17, 24, 21, 33), "tensor cores"),
    ("tiny", plain, "float16", square(57, 64, 50, 5), "tensor cores"),
    ("tiny", plain, "complex128", square(43, 40, 36, 5), ""),
    ("tiny", batch_innermost, "float32", [(3, 4, 301), (4, 5, 301)], ""),
    ("tiny", gemm, "float64", [*square(5, 5, 5, 301), (301, 5, 5)], ""),
    ("tiny", indexed, "float32", square(8, 8, 8, 3), ""),
    ("tiny", chain, "float32", square(6, 6, 6, 5001), "chain"),
    ("skinny", plain, "complex64", square(4, 3001, 4), ""),
    ("skinny", transposed, "float32", [(40_001, 3), (3, 40_001)], "each sum in"),
    ("skinny", plain, "int8", square(5, 70, 20_000), "each sum in"),
    ("skinny", plain, "bool", square(3, 999, 20), ""),
    ("skinny", plain, "bfloat16", square(16, 200, 1500), "tensor cores"),
    ("skinny", indexed, "float32", square(2, 40, 300, 3), ""),
    ("simt", plain, "int32", square(70, 90, 50, 2), ""),
    ("simt", gram, "complex64", [(70, 50)], ""),
    ("simt", ragged, "float32", [(230, 40), (3, 40, 50)], ""),
    ("simt", indexed, "float64", square(40, 33, 20, 3), ""),
    ("simt", reduced, "float32", square(150, 901, 40), "row argmin"),
    ("half", plain, "float16", square(70, 90, 50), ""),
    ("cutlass", plain, "float16", square(136, 72, 200, 2), ""),
    ("cublas", gemm, "float32", [*square(40, 50, 60), (40, 50)], ""),
    ("cublas", gram, "float64", [(70, 50)], ""),
    ("cublas", plain, "int8", square(40, 37, 64), ""),
    ("hopper", plain, "bfloat16", square(300, 264, 600), ""),
    ("hopper", plain, "float16", square(1024, 1024, 1024), "2x1 clusters"),
    ("hopper", plain, "bfloat16", square(64, 64, 200, 24), "ping-pong"),
    ("hopper", transposed, "float16", [(200, 301), (267, 200)], "copies"),
    ("hopper", plain, "int8", square(200, 272, 300), ""),
    ("hopper", plain, "bfloat16", square(16, 64, 3000), "each sum in"),
    ("hopper", gram, "bfloat16", [(520, 136)], ""),
    ("hopper", gemm, "float16", [*square(200, 264, 72), (200, 264)], ""),
    ("hopper", gated, "bfloat16", [*square(200, 256, 72), (72, 256)], "a second product"),
    ("hopper", ragged, "bfloat16", [(230, 72), (3, 72, 136)], ""),
    ("hopper", gathered, "float16", [(90, 72), (3, 72, 144)], "gathers the rows"),
    ("hopper", indexed, "bfloat16", square(72, 72, 136, 3), ""),
    ("hopper", int4_weights, "bfloat16", square(70, 200, 448), "as int4"),
    ("hopper", fp8_blocks, "bfloat16", [(1152, 200), (1152, 136)], "as float8_e4m3fn"),
    ("hopper", reduced, "bfloat16", square(150, 901, 40), "row argmin"),
    ("mma", plain, "bfloat16", square(300, 520, 600), ""),
    ("mma", transposed, "float16", [(1200, 301), (267, 1200)], ""),
    ("mma", transposed, "float32", [(200, 300), (268, 200)], ""),
    ("mma", plain, "float16", square(9, 301, 333), "in place"),
    ("mma", plain, "int8", square(200, 272, 300), ""),
    ("mma", plain, "bfloat16", square(16, 64, 9000), "each sum in"),
    ("mma", gram, "bfloat16", [(520, 136)], ""),
    ("mma", gemm, "float16", [*square(200, 264, 72), (200, 264)], ""),
    ("mma", gated, "bfloat16", [*square(200, 256, 72), (72, 256)], "a second product"),
    ("mma", ragged, "bfloat16", [(230, 72), (3, 72, 136)], ""),
    ("mma", gathered, "float16", [(90, 72), (3, 72, 144)], "gathers the rows"),
    ("mma", indexed, "bfloat16", square(72, 72, 136, 3), ""),
    ("mma", int4_weights, "float16", square(20, 200, 448), "as int4"),
    ("mma", reduced, "float16", square(150, 901, 40), "row argmin"),
    ("split", plain, "float32", square(200, 264, 300), ""),
    ("split", transposed, "complex64", [(150, 70), (99, 150)], "one float16 part"),
    ("split", graded, "float32", square(200, 264, 300), ""),
    ("split", infinite, "float32", square(200, 264, 300), ""),
    ("split", invariant, "float32", square(100, 90, 150), ""),
    ("split", reduced, "float32", square(150, 901, 40), "row argmin"),
    ("split", gram, "float32", [(300, 150)], ""),
    ("split", transposed, "float32", [(9001, 70), (99, 9001)], "each sum in"),
    ("residue", plain, "float64", square(200, 264, 300), "14 products"),
    ("residue", transposed, "complex128", [(1500, 70), (99, 1500)], "30 products"),
    ("residue", transposed, "float64", [(9001, 30), (19, 9001)], "read once"),
    ("residue", infinite, "float64", square(200, 264, 300), ""),
    ("residue", gram, "complex128", [(300, 150)], ""),
    ("residue", gemm, "int64", [*square(200, 264, 300), (200, 264)], "36 products"),
]


@pytest.mark.kernel_part
@pytest.mark.parametrize(
    ("implementation", "function", "dtype", "shapes", "words"),
    [pytest.param(*x, marks=MARKS[x[0]], id=f"{x[0]}-{x[1].__name__}-{x[2]}") for x in PARTS],
)
def test_a_part(pytestconfig, implementation, function, dtype, shapes, words):
    def pick(configurations):
        if implementation == "hopper" and pytestconfig.getoption("--plain-stores"):
            return configurations[0]._replace(plain_stores=True)
        if words == "in place":  # which is not the fastest way on every card
            return next(x for x in configurations if x.in_place)
        return configurations[0]

    # On six multiprocessors even a small product gives a persistent block several tiles.
    # Only on the mma loop can `residue` do without the copy engine's stores.
    is_on_mma = implementation == "residue" and pytestconfig.getoption("--plain-stores")
    planned_for = "sm_89" if words == "read once" else "sm_80" if is_on_mma else None
    on_few = Pinned(implementation, pick, 6, planned_for)
    operands = [integers(shape, dtype, seed) for seed, shape in enumerate(shapes)]
    ours = functools.partial(function, implementation=on_few)
    assert words in str(jax_gemm.explain(ours)(*operands))
    expected = on_cpu(functools.partial(function, implementation="xla"), *operands)
    assert_same_trees(jax.device_get(jax.jit(ours)(*operands)), expected)


@pytest.mark.kernel_part
@pytest.mark.gpu
def test_to_complex():
    real = integers((301, 7), "float32")
    assert_same_trees(np.asarray(jax_gemm.to_complex(real, -real)), real - 1j * real)
