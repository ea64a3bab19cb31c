"""Which programs are found to only reduce a product. `host` stands in for the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from accelerate_support import assert_close_trees, details, native, products
from meshes import KINDS
from reduced_support import (
    PROGRAMS,
    check_reduced,
    cross_entropy,
    distances,
    furthest_both_ways,
    nearest,
    passes,
    points,
)
from support import gaussian, integers, lowered_text, spec
from xla_gpu import Compiled, needs_the_plugin

import jax_gemm

X, Y = points("float32", 21, 37, 5)
LABELS = np.random.default_rng(0).integers(0, 37, 21, "int32")
ROWS, COLUMNS, WHOLE = (gaussian(x, seed=3) for x in ((21,), (37,), (21, 37)))


def named(functions):
    return pytest.mark.parametrize("function", functions.values(), ids=functions)


@pytest.mark.parametrize("batch", [(), (3,), (2, 3)], ids=str)
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda x: x.__name__)
def test_a_program(program, batch):
    check_reduced(program, points("float32", 21, 37, 5, *batch), count=PROGRAMS[program])


def of_two_points(a, b):
    return jnp.exp(-(a @ a + b @ b - 2 * a @ b) / 9)


def for_each_pair(function, x, y):
    return jax.vmap(lambda a: jax.vmap(functools.partial(function, a))(y))(x)


SPELLINGS = {
    "mean": lambda s: jnp.tanh(s).mean(1),
    "kept axes": lambda s: (s.min(0, keepdims=True), s.argmin(0, keepdims=True)),
    "logsumexp": lambda s: jax.nn.logsumexp(COLUMNS - s / 8, 1),
    "logsumexp of columns": lambda s: jax.nn.logsumexp(ROWS[:, None] - s / 8, 0),
    "optax": lambda s: optax.softmax_cross_entropy_with_integer_labels(s, LABELS).mean(),
    "indexed": lambda s: jax.nn.log_softmax(s)[jnp.arange(21), LABELS - 9],
    "clipped pick": lambda s: jnp.take_along_axis(s, 3 * LABELS[:, None] - 60, 1, mode="clip"),
    "filled pick": lambda s: jnp.take_along_axis(s, 2 * LABELS[:, None], 1, fill_value=7),
    "pick of columns": lambda s: jnp.take_along_axis(s, np.arange(37)[None] % 21, 0),
    "transposed": lambda s: (s.T * ROWS + COLUMNS[:, None]).max(0),
    "rows cut": lambda s: (s.reshape(3, 7, 37) + ROWS[:7, None]).argmax(2),
    "rows cut and turned": lambda s: s.reshape(3, 7, 37).transpose(1, 2, 0).min(1),
    "some rows too": lambda s: s.reshape(3, 7, 37).sum((0, 2)),
    "whole operand": lambda s: jnp.where(WHOLE > 0, s * WHOLE, 0).sum(1),
    "no diagonal": lambda s: jnp.where(jnp.eye(21, 37, dtype=bool), jnp.inf, s).argmin(1),
    "one hot": lambda s: (jax.nn.one_hot(LABELS, 37) * s).sum(1),
    "any and all": lambda s: ((s > 9).any(1), (s > -9).all(1)),
    "count": lambda s: jnp.count_nonzero(s > 1, 1),
    "by a vector": lambda s: jnp.exp(s / 9) @ COLUMNS,
    "a vector by it": lambda s: ROWS @ jnp.exp(s / 9),
    "columns by it": lambda s: WHOLE[:, :4].T @ jnp.exp(s / 9),
    "a result used early": lambda s: (jnp.sort(s.max(1)), s.min(1)),
    "an unused result": lambda s: (s.min(1), s.max(1))[0],
    "rounded": lambda s: (s * 1.01).astype("bfloat16").argmax(1),
}
TWO_PASSES = {
    "softmax by a vector": lambda s: jax.nn.softmax(s / 9) @ COLUMNS,
    "masked logsumexp": lambda s: jax.nn.logsumexp(s, 1, where=WHOLE > 1),
    "logsumexp of all": lambda s: jax.nn.logsumexp(s / 9),
    "pick of the best": lambda s: jnp.take_along_axis(s * COLUMNS, s.argmax(1)[:, None], 1),
}
LEFT = {
    "returned": lambda s: (s.sum(1), s),
    "softmax": lambda s: jax.nn.softmax(s),
    "sorted": lambda s: jnp.sort(s, 1).sum(1),
    "sliced": lambda s: s[:, 1:].sum(1),
    "product": lambda s: (s / 9).prod(1),
    "many columns": lambda s: s @ gaussian((37, 17)),
    "part of a row": lambda s: s.reshape(111, 7).sum(1),
    "flat place": lambda s: s.argmax(),
    "two picks a row": lambda s: jnp.take_along_axis(s, np.stack([LABELS] * 2, 1), 1),
    "rows in any order": lambda s: s[LABELS % 21, LABELS],
    "rows backwards": lambda s: s[20 - jnp.arange(21), LABELS],
    "a turned operand": lambda s: (s * WHOLE).sum(0),
    "a loop between": lambda s: (s - jax.lax.map(jnp.tanh, s.max(1))[:, None]).sum(1),
    "complex": lambda s: (s * 1j).sum(1),
    "a huge integer": lambda s: jnp.where((s > 0).astype("int64") + 2**60 == 2**60 + 1, s, 0).sum(
        1
    ),
}


@named(SPELLINGS)
def test_a_spelling(function):
    check_reduced(lambda x, y: function(x @ y.T), (X, Y))


@named(TWO_PASSES)
def test_terms_that_need_an_earlier_reduction_take_another_pass(function):
    check_reduced(lambda x, y: function(x @ y.T), (X, Y), count=2)


@named(LEFT)
def test_what_no_reducer_does_is_left(function):
    check_reduced(lambda x, y: function(x @ y.T), (X, Y), count=0, tolerance=1e-4)


def test_a_function_of_two_points():
    check_reduced(lambda x, y: for_each_pair(of_two_points, x, y) @ COLUMNS, (X, Y))
    check_reduced(lambda x, y: for_each_pair(of_two_points, x, y).mean(0), (X, Y))


@pytest.mark.parametrize(
    "cdist",
    [
        jax.jit(distances),
        jax.jit(lambda x, y: jnp.sqrt(jax.jit(distances)(x, y))),
        functools.partial(for_each_pair, jax.jit(of_two_points)),
    ],
    ids=["jit", "nested", "of two points"],
)
def test_a_product_that_a_jit_returns(cdist):
    check_reduced(lambda x, y: (cdist(x, y).min(1), cdist(y, x) @ ROWS), (X, Y), count=2)


def test_a_jit_stays_whole_if_more_than_a_reduction_would_change():
    def calls(function):
        return str(jax.make_jaxpr(native(function))(X, Y)).count("name=distances")

    placed = jax.jit(distances, out_shardings=jax.sharding.SingleDeviceSharding(jax.devices()[0]))
    assert calls(lambda x, y: jax.jit(distances)(x, y).min(1)) == 0
    assert calls(lambda x, y: jax.lax.sort(jax.jit(distances)(x, y)).min(1)) == 1
    assert calls(lambda x, y: placed(x, y).min(1)) == 1


def test_a_product_whose_reduction_is_unused():
    assert_close_trees(jax.jit(native(lambda x, y: ((x @ y.T).sum(1), x)[1]))(X, Y), X)


def test_explain_measures_it():
    (product,) = jax_gemm.explain(native(nearest), measure=True)(X, Y).products
    assert "row argmin" in product.details and set(product.measured_seconds) == {"xla", "host"}


def test_a_gram_product():
    check_reduced(lambda y: nearest(y, y), (Y,))


def test_a_square_beside_its_transpose_is_left():
    check_reduced(lambda x, y: ((s := x @ y.T) * s.T).sum(1), (X, Y[:21]), count=0)


def test_rows_of_two_axes_and_an_operand_in_another_order():
    x, y, bias = X.reshape(3, 7, 5), Y[:36].reshape(4, 9, 5), gaussian((7, 3, 1, 1))

    def function(x, y):
        s = jnp.einsum("abk,cdk->bacd", x, y) + bias
        return s.reshape(7, 3, 36).argmax(2), s.sum((2, 3))

    check_reduced(function, (x, y))


def test_a_distance_by_differences_holds_no_product():
    function = native(lambda x, y: ((x[:, None] - y) ** 2).sum(-1).argmin(1))
    assert products(function, X, Y) == ()


def test_a_gated_pair_stays_one_product():
    function = native(lambda x, y, z: (jax.nn.silu(x @ y.T) * (x @ z.T)).sum(1), "host")
    (found,) = details(function, X, Y, Y + 1)
    assert "a second product" in found


def sinkhorn_step(x, y, g):
    return jax.nn.logsumexp(g - distances(x, y) / 8, 1)


@pytest.mark.parametrize(
    "transformed",
    [
        lambda f: jax.grad(lambda *args: f(*args).sum(), (0, 1, 2)),
        lambda f: lambda x, y, g: jax.vmap(f, (None, None, 0))(x, y, jnp.stack([g, -g])),
        lambda f: lambda x, y, g: jax.lax.scan(lambda x, _: (x / 2, f(x, y, g)), x, length=2),
        lambda f: jax.checkpoint(f),
    ],
    ids=["grad", "vmap", "scan", "checkpoint"],
)
@pytest.mark.parametrize("is_inside", [True, False])
def test_under_a_transformation(transformed, is_inside):
    ours = transformed(native(sinkhorn_step)) if is_inside else native(transformed(sinkhorn_step))
    expected = transformed(sinkhorn_step)(X, Y, COLUMNS)
    assert_close_trees(jax.jit(ours)(X, Y, COLUMNS), expected, 1e-4)


def test_under_enable():
    function = jax.jit(sinkhorn_step)
    with jax_gemm.enable(implementation="host"):
        assert passes(function, X, Y, COLUMNS) == 1
        actual = function(X, Y, COLUMNS)
    assert_close_trees(actual, function(X, Y, COLUMNS))


def several(x, y, labels):
    s = x @ y.T
    picked = jnp.take_along_axis(jax.nn.log_softmax(s), labels[:, None], 1)
    return (
        s.argmin(1),
        picked,
        jnp.tanh(s) @ y,
        jnp.where(jnp.tri(1, 37, 9, dtype=bool), s, 0).sum(1),
    )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_inside", [True, False])
@pytest.mark.parametrize("check_vma", [True, False])
def test_a_manual_shard_is_reduced(kind, is_inside, check_vma):
    mesh, rows = jax.make_mesh((3,), ("rows",), (KINDS[kind],)), jax.P("rows")
    mapped = functools.partial(
        jax.shard_map, in_specs=(rows, jax.P(), rows), out_specs=rows, check_vma=check_vma
    )
    expected = several(X, Y, LABELS)
    with jax.set_mesh(mesh):
        x, labels = jax.device_put((X, LABELS), rows)
        ours = mapped(native(several)) if is_inside else native(mapped(several))
        assert passes(ours, x, Y, labels) == 1
        assert_close_trees(jax.jit(ours)(x, Y, labels), expected)


@named(
    {
        "labels": optax.softmax_cross_entropy_with_integer_labels,
        "a bias": lambda s, labels: jax.nn.logsumexp(s / 8 + labels[:, None], 1),
    }
)
def test_only_an_operand_of_the_epilogue_varies(function):
    mesh, rows = jax.make_mesh((3,), ("rows",), (KINDS["auto"],)), jax.P("rows")
    mapped = jax.shard_map(
        lambda x, y, labels: function(x @ y.T, labels),
        mesh=mesh,
        in_specs=(jax.P(), jax.P(), rows),
        out_specs=rows,
    )
    operands = X, Y, np.concatenate([LABELS, LABELS[::-1], LABELS // 2])
    assert passes(native(mapped), *operands) == 1
    assert_close_trees(jax.jit(native(mapped))(*operands), jax.jit(mapped)(*operands))


@pytest.mark.parametrize("kind", KINDS)
def test_a_product_that_jax_shards_is_stored(kind):
    expected = nearest(X, Y)
    with jax.set_mesh(jax.make_mesh((3,), ("rows",), (KINDS[kind],))):
        x = jax.device_put(X, jax.P("rows"))
        assert passes(native(nearest), x, Y) == 0
        assert_close_trees(jax.jit(native(nearest))(x, Y), expected)


def by_default(function, dtype, m, n, k, **options):
    return passes(jax_gemm.accelerate(function, **options), spec(dtype, m, k), spec(dtype, n, k))


@pytest.mark.parametrize(
    ("function", "dtype", "sizes", "count"),
    [
        (nearest, "bfloat16", (2**16, 4096, 64), 1),
        (nearest, "float32", (5000, 30001, 3), 1),
        (cross_entropy, "bfloat16", (16384, 128256, 2048), 1),
        (furthest_both_ways, "bfloat16", (2**14, 2**14, 64), 2),
        (furthest_both_ways, "bfloat16", (2**14, 2**14, 4096), 0),  # two products take longer
        (nearest, "float32", (2**14, 2**14, 1), 0),  # XLA's loop stores nothing either
        (nearest, "float32", (1, 2**22, 64), 0),
        (nearest, "bfloat16", (300, 300, 64), 0),
        (nearest, "float64", (2**14, 2**14, 512), 0),
        (nearest, "float64", (2**20, 2**20, 512), 1),  # slower, but no card holds the product
    ],
)
def test_the_default_reduces_where_that_pays(target, function, dtype, sizes, count):
    assert by_default(function, dtype, *sizes) == count


@pytest.mark.parametrize(("name", "count"), [("mma", 1), ("simt", 1), ("cublas", 0), ("xla", 0)])
def test_an_outer_wrapper_names_the_implementation(target, name, count):
    ours = jax_gemm.accelerate(jax_gemm.accelerate(nearest), implementation=name)
    operands = [spec("bfloat16", 8192, 64)] * 2
    assert [x.implementation for x in products(ours, *operands)] == [name]
    assert passes(ours, *operands) == count


def test_a_batch_invariant_product_is_stored(target):
    assert by_default(nearest, "bfloat16", 2**16, 4096, 64, batch_invariant=True) == 0


def test_few_rows_by_codes_still_read_the_codes(target):
    def next_words(x, codes, scales):
        return (x @ (codes.astype(x.dtype) * scales[:, None]).reshape(4096, -1)).argmax(1)

    shapes = ("bfloat16", 16, 4096), ("int4", 32, 128, 65536), ("bfloat16", 32, 65536)
    (found,) = details(jax_gemm.accelerate(next_words), *(spec(*x) for x in shapes))
    assert "as int4" in found


def kernel_by_vector(x, y, v):
    return jnp.matmul(jnp.exp(-distances(x, y) / 2), v)


HUGE = spec("float32", 2**20, 8), spec("float32", 2**20, 8), spec("float32", 2**20)


@pytest.mark.parametrize("name", ["sm_90", "sm_86"])
@pytest.mark.parametrize("precision", ["default", "highest"])
def test_no_array_is_as_large_as_the_product(target, name, precision):
    target(name)
    with jax.default_matmul_precision(precision):
        assert "1048576x1048576x" not in lowered_text(jax_gemm.accelerate(kernel_by_vector), *HUGE)


@pytest.mark.plugin
@needs_the_plugin
@pytest.mark.parametrize("precision", ["default", "highest"])
def test_a_huge_kernel_sum_takes_little_memory(target, precision):
    with jax.default_matmul_precision(precision):
        assert Compiled(jax_gemm.accelerate(kernel_by_vector), *HUGE).temporary_bytes < 256 << 20


def random_function(rng):
    """A product in any order of axes, then random moves and broadcast steps, and a reduction."""
    sizes = dict(zip("bijpqk", rng.choice([1, 2, 3, 4, 6, 18, 20], 6), strict=True))
    sizes[rng.choice([*"ijpq"])] = 18
    lhs, rhs, out = ("".join(rng.permutation([*x])) for x in ("bijk", "bpqk", "bijpq"))
    operands = [integers([sizes[x] for x in axes], "float32", len(axes)) for axes in (lhs, rhs)]
    seed = rng.integers(2**30)

    def function(x, y):
        rng, s = np.random.default_rng(seed), jnp.einsum(f"{lhs},{rhs}->{out}", x, y)
        names = [*out]
        for step in rng.integers(0, 4, 4):
            at = rng.integers(len(names) - 1)
            if step == 0:
                order = rng.permutation(len(names))
                s, names = s.transpose(order), [names[x] for x in order]
            elif step == 1 and len(names) > 3:
                s = s.reshape(*s.shape[:at], -1, *s.shape[at + 2 :])
                names[at : at + 2] = [names[at] + names[at + 1]]
            else:
                s += integers(np.where(rng.random(s.ndim) < 0.4, s.shape, 1), "float32")
        side = {*rng.choice(["ij", "pq"]), *"b" * rng.integers(2)}
        axes = tuple(at for at, name in enumerate(names) if side & {*name})
        if len(axes) == 1:
            return s.argmin(axes[0]), jax.nn.logsumexp(s, axes)
        return s.max(axes), (s * s).sum(axes)

    return function, operands


def test_random_layouts():
    rng, reduced = np.random.default_rng(0), 0
    for _ in range(20):
        function, operands = random_function(rng)
        reduced += passes(native(function), *operands) > 0
        assert_close_trees(jax.jit(native(function))(*operands), jax.jit(function)(*operands))
    assert reduced >= 8
