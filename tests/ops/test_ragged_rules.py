"""`ragged_dot` as a twin of JAX's: axes, types, errors, transformations and sharding."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from ragged_support import SUM_OVER_ROWS, one_hot_product, ragged_on, row_loop, sum_loop
from support import assert_same, assert_same_trees, integers, on_cpu, spec

import jax_gemm

each_route = pytest.mark.parametrize(
    "implementation", ["host", None, pytest.param("native", marks=pytest.mark.gpu)]
)
CPUS = jax.devices("cpu")
LHS, RHS, SIZES = integers((9, 4), "float32"), integers((3, 4, 5), "float32"), np.int32([2, 0, 6])


def with_derivatives(function):
    def derivatives(lhs, rhs, sizes):
        def product(a, b):
            return function(a, b, sizes)

        result, pull_back = jax.vjp(product, lhs, rhs)
        return result, pull_back(result % 3), jax.jvp(product, (lhs, rhs), (lhs % 2, rhs % 3))[1]

    return derivatives


@pytest.mark.parametrize("implementation", ["host", pytest.param("native", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("lhs", "rhs", "sizes", "dimensions", "ragged", "group"),
    [
        ((4, 9), (5, 4, 3), (3,), (((0,), (1,)), ((), ())), 1, [2]),
        ((2, 9, 4), (3, 2, 4, 5), (2, 3), (((2,), (2,)), ((0,), (1,))), 1, [0]),
        ((2, 9, 3, 4, 2), (3, 2, 4, 5, 2), (2, 3), (((3, 4), (2, 1)), ((), ())), 1, [0]),
        ((2, 9, 4), (3, 4, 5), (3,), (((2,), (1,)), ((), ())), 1, [0]),
        ((4, 9), (9, 5), (3,), (((1,), (0,)), ((), ())), 1, []),
        ((2, 4, 9), (9, 2, 5), (2, 3), (((2,), (0,)), ((0,), (1,))), 2, []),
        ((2, 9, 3, 4), (2, 9, 3, 5), (2, 3), (((0, 1, 2), (0, 1, 2)), ((), ())), 1, []),
        ((9, 2, 4), (9, 4, 5), (3,), (((2,), (1,)), ((0,), (0,))), 0, []),
    ],
    ids=str,
)
def test_every_mode_matches_lax(implementation, lhs, rhs, sizes, dimensions, ragged, group):
    numbers = lax.RaggedDotDimensionNumbers(dimensions, [ragged], group)
    sizes = np.random.default_rng(0).integers(0, 5, sizes, "int32")
    operands = (integers(lhs, "float32", 0), integers(rhs, "float32", 1), sizes)
    options = {"ragged_dot_dimension_numbers": numbers}
    ours = jax_gemm.ragged_dot_general(*operands, **options, implementation=implementation)
    assert_same(ours, on_cpu(functools.partial(lax.ragged_dot_general, **options), *operands))


@each_route
@pytest.mark.parametrize("axes", [(0, 0, 0), (1, None, None), (None, 3, None), (None, None, 1)])
def test_vmap_of_values_and_derivatives(implementation, axes):
    stacks = (np.stack([LHS, -LHS[::-1]]), np.stack([RHS, RHS[::-1]]), np.int32([SIZES, [4, 4, 4]]))
    operands = [
        x[0] if axis is None else np.moveaxis(x, 0, axis)
        for x, axis in zip(stacks, axes, strict=True)
    ]

    def both_orders(function):
        outside = jax.vmap(with_derivatives(function), axes)
        return lambda *x: (outside(*x), with_derivatives(jax.vmap(function, axes))(*x))

    actual = jax.jit(both_orders(ragged_on(implementation)))(*operands)
    assert_same_trees(actual, on_cpu(both_orders(one_hot_product), *operands))


def test_vmap_over_the_offset():
    shares = jax.vmap(lambda rhs, at: ragged_on("host")(LHS, rhs, SIZES, group_offset=at))
    total = shares(RHS[:, None], np.arange(3)[:, None]).sum(0)
    assert_same(total, row_loop(LHS, RHS, SIZES).astype("float32"))


def test_an_offset_moves_the_groups_of_a_sum():
    sums = jax_gemm.ragged_dot_general(LHS, LHS, SIZES, SUM_OVER_ROWS, group_offset=np.int8([2]))
    assert_same(sums, sum_loop(LHS, LHS, SIZES, 3, offset=2).astype("float32"))


@pytest.mark.parametrize("implementation", ["host", pytest.param("native", marks=pytest.mark.gpu)])
def test_second_derivatives(implementation):
    def second(function):
        def loss(lhs, rhs):
            return (function(lhs, rhs, SIZES) ** 2).sum()

        def slope(lhs, rhs):
            return sum(x.sum() for x in jax.grad(loss, (0, 1))(lhs, rhs))

        return lambda *x: (jax.hessian(loss, (0, 1))(*x), jax.grad(slope, (0, 1))(*x))

    actual = jax.jit(second(ragged_on(implementation)))(LHS, RHS)
    assert_same_trees(actual, on_cpu(second(one_hot_product), LHS, RHS))


@pytest.mark.parametrize("implementation", ["host", None])
def test_experts_spread_over_devices(implementation):
    mesh = jax.make_mesh((3,), ("experts",), (jax.sharding.AxisType.Auto,), devices=CPUS[:3])

    @jax.shard_map(mesh=mesh, in_specs=(P(), P("experts"), P()), out_specs=P())
    def layer(lhs, rhs, sizes):
        own = ragged_on(implementation)(lhs, rhs, sizes, group_offset=lax.axis_index("experts"))
        return lax.psum(own, "experts")

    actual = jax.jit(with_derivatives(layer))(LHS, RHS, SIZES)
    assert_same_trees(actual, on_cpu(with_derivatives(one_hot_product), LHS, RHS, SIZES))


def test_explicitly_sharded_operands():
    mesh = jax.make_mesh((3,), ("x",), (jax.sharding.AxisType.Explicit,), devices=CPUS[:3])
    expected = row_loop(LHS, RHS, SIZES).astype("float32")
    with jax.set_mesh(mesh):
        lhs = jax.device_put(LHS, P("x"))
        result = ragged_on(None)(lhs, RHS, SIZES, out_sharding=P("x"))
        assert result.sharding.spec[0] == "x"
        assert_same(result, expected)
        assert_same(ragged_on("host")(LHS, RHS, SIZES, out_sharding=P("x")), expected)
        stacked = jax.device_put(np.stack([LHS] * 3), P("x"))
        assert_same(
            jax.vmap(ragged_on(None), (0, None, None))(stacked, RHS, SIZES),
            np.stack([expected] * 3),
        )
        with pytest.raises(ValueError, match="give out_sharding"):
            ragged_on(None)(lhs, RHS, SIZES)
        assert_same(ragged_on("host")(lhs, RHS, SIZES, out_sharding=P("x")), expected)


def test_a_symbolic_number_of_rows():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("m, 4"), "float32")
    exported = jax.export.export(jax.jit(ragged_on(None)), platforms=["cpu"])(rows, RHS, SIZES)
    assert_same(exported.call(LHS, RHS, SIZES), row_loop(LHS, RHS, SIZES).astype("float32"))


@pytest.mark.parametrize("implementation", ["host", None])
@pytest.mark.parametrize(
    ("lhs", "rhs", "preferred"),
    [("bfloat16", "float32", None), ("int8", "int8", "int32"), ("float32", "complex64", None)],
)
def test_types_are_those_of_lax(implementation, lhs, rhs, preferred):
    operands = (integers((9, 4), lhs), integers((3, 4, 5), rhs), SIZES)
    preferred = preferred or jnp.result_type(lhs, rhs)
    expected = on_cpu(
        functools.partial(lax.ragged_dot, preferred_element_type=preferred), *operands
    )
    assert_same(ragged_on(implementation, preferred_element_type=preferred)(*operands), expected)


@pytest.mark.parametrize("shapes", [(0, 4, 5, 3), (9, 0, 5, 3), (9, 4, 0, 3), (9, 4, 5, 0)])
def test_empty_products(shapes):
    m, k, n, groups = shapes
    operands = (np.ones((m, k)), np.ones((groups, k, n)), np.ones(groups, int))
    result, (lhs_gradient, rhs_gradient), _ = with_derivatives(ragged_on("host"))(*operands)
    assert_same(result, np.zeros((m, n)))
    assert_same_trees((lhs_gradient, rhs_gradient), (0 * operands[0], 0 * operands[1]))


@pytest.mark.parametrize(
    "sizes", [np.uint8([2, 255, 1]), np.int64([2, 2**32, 1]), np.uint64([2, 2**63, 1])], ids=str
)
def test_every_kind_of_size(sizes):
    expected = row_loop(LHS, RHS, [2, 7, 0]).astype("float32")
    assert_same(ragged_on("host")(LHS, RHS, sizes), expected)
    assert_same(jax.jit(ragged_on("host"))(LHS, RHS, sizes), expected)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"group_sizes": np.ones(3)}, TypeError, "group_sizes has the type float64"),
        ({"group_sizes": [1, 2]}, TypeError, "group_sizes has 2 groups, but rhs has 3"),
        ({"group_sizes": 3}, TypeError, "rank of group_sizes"),
        ({"group_offset": [0, 1]}, ValueError, r"group_offset has the shape \(2,\)"),
        ({"group_offset": 0.5}, TypeError, "group_offset has the type float"),
        ({"lhs": LHS.T}, TypeError, "contracting dimensions to have the same shape"),
        ({"rhs": "weights"}, TypeError, "rhs is a str, not an array"),
        ({"implementation": "fast"}, ValueError, "unknown implementation 'fast'"),
    ],
)
def test_bad_input(changes, error, message):
    with pytest.raises(error, match=message):
        jax_gemm.ragged_dot(**{"lhs": LHS, "rhs": RHS, "group_sizes": SIZES, **changes})


def test_too_many_rows():
    with pytest.raises(ValueError, match=f"lhs has {2**30} rows"):
        jax.eval_shape(jax_gemm.ragged_dot, spec("float32", 2**30, 4), RHS, SIZES)


def test_an_export_in_which_only_another_argument_has_a_symbolic_size():
    rows, matrices = integers((6, 4), "float32"), integers((2, 4, 3), "float32")
    sizes = np.array([1, 4], "int32")

    def program(rows, other):
        return jax_gemm.ragged_dot(rows, matrices, sizes), other

    with jax.enable_x64(False):
        types = jax.export.symbolic_args_specs((rows, rows), (None, "t, _"))
        actual, _ = jax.export.export(jax.jit(program))(*types).call(rows, rows)
    assert_same(actual, row_loop(rows, matrices, sizes).astype("float32"))
