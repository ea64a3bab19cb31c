"""Several devices, on the CPU: our kernels inside shard_map, and XLA's product outside it."""

import jax
import jax.numpy as jnp
import pytest
from jax import P
from jax.sharding import AxisType, NamedSharding
from support import assert_same, assert_same_trees, integers, matmul_on

import jax_gemm

A, B = integers((8, 16, 8), "float32"), integers((8, 8, 4), "float32", 1)
each_axis_type = pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])


def make_mesh(axis_type):
    return jax.make_mesh((4, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))


def placed(mesh, *specs):
    return [jax.device_put(x, NamedSharding(mesh, s)) for x, s in zip((A, B), specs, strict=True)]


def value_and_gradients(matmul):
    return jax.value_and_grad(lambda a, b: (matmul(a, b) ** 2).sum(), (0, 1))


@each_axis_type
@pytest.mark.parametrize("specs", [(P("x"), P("x")), (P(None, "x"), P())], ids=["batch", "rows"])
def test_the_default_never_gathers_sharded_operands(axis_type, specs):
    mesh = make_mesh(axis_type)
    with jax.set_mesh(mesh):
        a, b = placed(mesh, *specs)
        for program in (lambda matmul: matmul, value_and_gradients):
            ours = jax.jit(program(jax_gemm.matmul))
            assert "all-gather" not in ours.lower(a, b).compile().as_text()
            assert_same_trees(ours(a, b), program(jnp.matmul)(a, b))
        assert jax_gemm.matmul(a, b).sharding == jnp.matmul(a, b).sharding


@each_axis_type
def test_sharded_operands_keep_a_winning_kernel_out(target, axis_type):
    sharding = NamedSharding(make_mesh(axis_type), P("x"))
    shape = (2**20, 3, 3)
    whole, split = (jax.ShapeDtypeStruct(shape, "complex64", sharding=s) for s in (None, sharding))
    assert jax_gemm.explain(jax_gemm.matmul)(whole, whole).products[0].implementation == "tiny"
    (product,) = jax_gemm.explain(jax_gemm.matmul)(split, split).products
    assert product.implementation == "xla"
    assert "shard_map" in product.reason


@each_axis_type
@pytest.mark.parametrize("implementation", ["host", "native"])
def test_a_name_raises_on_sharded_operands(axis_type, implementation):
    with pytest.raises(ValueError, match=r"may be sharded.*shard_map"):
        matmul_on(implementation)(*placed(make_mesh(axis_type), P("x"), P("x")))


def test_operands_that_are_known_to_be_replicated_run_natively():
    assert_same(matmul_on("host")(*placed(make_mesh(AxisType.Explicit), P(), P())), A @ B)


@each_axis_type
@pytest.mark.parametrize("wrap", [jax.jit, lambda function: function], ids=["jit", "eager"])
def test_inside_shard_map(axis_type, wrap):
    mesh, specs = make_mesh(axis_type), (P("x", "y"), P("x"))

    def program(matmul):
        shard = jax.shard_map(jax.vmap(matmul), mesh=mesh, in_specs=specs, out_specs=P("x", "y"))
        return wrap(value_and_gradients(shard))

    with jax.set_mesh(mesh):
        a, b = placed(mesh, *specs)
        assert_same_trees(program(matmul_on("host"))(a, b), program(jnp.matmul)(a, b))


@each_axis_type
def test_a_shard_map_that_leaves_an_axis_open_is_still_sharded(axis_type):
    mesh = make_mesh(axis_type)
    specs = {"in_specs": P("x"), "out_specs": P("x"), "axis_names": {"x"}}
    with jax.set_mesh(mesh), pytest.raises(ValueError, match="may be sharded"):
        shard = jax.shard_map(matmul_on("host"), mesh=mesh, **specs)
        jax.jit(shard)(*placed(mesh, P("x", "y"), P("x")))


def test_out_sharding_under_vmap_and_grad():
    mesh = make_mesh(AxisType.Explicit)

    def program(matmul):
        return jax.vmap(lambda a, b: matmul(a, b, out_sharding=P("y")))

    with jax.set_mesh(mesh):
        a, b = placed(mesh, P("x", None, "y"), P("x", "y"))
        ours, theirs = program(jax_gemm.matmul), program(jnp.matmul)
        assert ours(a, b).sharding == theirs(a, b).sharding
        assert_same_trees(value_and_gradients(ours)(a, b), value_and_gradients(theirs)(a, b))


def reduced_weights(matmul, a, b):
    return matmul(jax.reshard(a, P("x")), jax.reshard(b, P(reduced={"x"})))


def unreduced_result(matmul, a, b):
    a, b = jax.reshard(a, P(None, "x")), jax.reshard(b, P("x"))
    return jax.reshard(matmul(a, b, out_sharding=P(unreduced={"x"})), P())


@pytest.mark.parametrize("layer", [reduced_weights, unreduced_result])
def test_reduced_and_unreduced_shardings(layer):
    def run(matmul):
        return jax.jit(value_and_gradients(lambda a, b: layer(matmul, a, b)))(*operands)

    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        operands = jax.device_put((A[0], B[0]), P())
        assert_same_trees(run(jax_gemm.matmul), run(jnp.matmul))
