"""Quantised weights on a mesh: each shard gets its codes and factors, not the widened matrix."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax
from meshes import collective_bytes, each_kind, make_mesh, placed
from narrow_support import codes_read, exact_quantized, quantized_spec, unrounded
from support import assert_same, integers, on_cpu, spec, widened
from xla_gpu import Compiled, h100s, needs_the_plugin

import jax_gemm

pytestmark = pytest.mark.filterwarnings("error:jax_gemm")
SPECS = {
    "columns": (P("x"), P(None, "y")),
    "rows": (P("x", "y"), P("y")),
    "fully sharded": (P("x"), P("x", "y")),
}
each_spec = pytest.mark.parametrize(("x_spec", "w_spec"), SPECS.values(), ids=SPECS)


def sharding_of(part, at, mesh):
    """Along the axes that can be split so."""
    entries = (
        x if x and size % mesh.shape[x] == 0 else None
        for x, size in zip(at, part.shape, strict=False)
    )
    return jax.NamedSharding(mesh, P(*entries))


def put(operand, at, mesh):
    return jax.tree.map(lambda x: jax.device_put(x, sharding_of(x, at, mesh)), operand)


def layer(x, w, columns=None):
    return jax_gemm.einsum("mk,kn->mn", x, w, **placed("x", columns))


@each_kind
@each_spec
@pytest.mark.parametrize("block", [(16, 1), (0, 1), (32, 8), (64, 0)])
def test_values(kind, x_spec, w_spec, block):
    """With 128 terms, the larger blocks must be cut finer to be shared among eight devices."""
    x = integers((16, 128), "float32")
    w = exact_quantized((128, 32), "uint4", block, "float32", "uint4")
    with jax.set_mesh(mesh := make_mesh(kind)):
        ours = jax.jit(jax_gemm.accelerate(layer, implementation="host"))
        actual = ours(put(x, x_spec, mesh), put(w, w_spec, mesh))
    assert_same(actual, (widened(x) @ unrounded(w)).astype("float32"))


def test_blocks_that_straddle_shards_and_sums_that_are_padded():
    def split_along_k(x, w):
        return layer(lax.with_sharding_constraint(x, P(None, ("x", "y"))), w)

    ours = jax.jit(jax_gemm.accelerate(split_along_k, implementation="host"))
    for k, group in ((96, 32), (60, 20), (60, 0), (60, 1)):
        x, w = (
            integers((4, k), "float32"),
            exact_quantized((k, 8), "int4", (group, 1), "float32", "int4"),
        )
        with jax.set_mesh(make_mesh("auto")):
            assert_same(ours(x, w), (widened(x) @ unrounded(w)).astype("float32"))


def gated(x, up, gate, bias):
    return jnp.maximum(jax_gemm.matmul(x, up) + bias, 0) * jax_gemm.matmul(x, gate)


@each_kind
def test_values_of_a_gated_pair(kind):
    x, bias = integers((16, 64), "float32"), integers((32,), "float32")
    weights = [exact_quantized((64, 32), "int4", (16, 1), "float32", seed=seed) for seed in (0, 1)]
    with jax.set_mesh(mesh := make_mesh(kind)):
        sharded = put(x, P("x"), mesh), *put(weights, P(None, "y"), mesh), put(bias, P("y"), mesh)
        actual = jax.jit(jax_gemm.accelerate(gated, implementation="host"))(*sharded)
    left, right = (widened(x) @ unrounded(w) for w in weights)
    assert_same(actual, (np.maximum(left + bias, 0) * right).astype("float32"))


def test_values_of_ragged_experts():
    x, sizes = integers((32, 32), "float32"), np.int32([3, 0, 9, 1, 2, 0, 11, 4])
    w = exact_quantized((8, 32, 16), "int4", (1, 16, 1), "float32")
    with jax.set_mesh(mesh := make_mesh("auto")):
        ours = jax.jit(lambda *given: jax_gemm.ragged_dot(*given, implementation="host"))
        actual = ours(put(x, P("y"), mesh), put(w, P("x"), mesh), sizes)
    expected = on_cpu(lax.ragged_dot, widened(x), unrounded(w), sizes)
    assert_same(actual, expected.astype("float32"))


def compiled_for_eight(kind, function, *described):
    """With the codes of our calls' operands, once its collectives are held to plain JAX's."""
    mesh = make_mesh(kind, h100s(8))
    operands = [
        jax.tree.map(lambda x, at=at: x.update(sharding=sharding_of(x, at, mesh)), operand)
        for operand, at in described
    ]
    with jax.set_mesh(mesh), jax.enable_x64(False):
        theirs = jax.jit(jax_gemm.accelerate(function, implementation="xla")).lower(*operands)
        ours = jax_gemm.accelerate(function, implementation="native")
        assert codes_read(ours, *operands) == [1]
        compiled = Compiled(ours, *operands)
    assert collective_bytes(compiled.program) <= collective_bytes(theirs.compile())
    bodies = compiled.computations.values()
    shapes = (
        body[name].shape
        for body in bodies
        for x in body.values()
        if x.is_ours
        for name in x.operands
    )
    return compiled, [x.partition("{")[0] for x in shapes if x.startswith("u8")]


@pytest.mark.plugin
@needs_the_plugin
@each_kind
@each_spec
def test_the_shards_read_codes(target, kind, x_spec, w_spec):
    x, w = spec("bfloat16", 64, 11008), quantized_spec((11008, 8192), "int4", (128, 1))
    function = functools.partial(layer, columns=(*w_spec, None)[1])
    compiled, codes = compiled_for_eight(kind, function, (x, x_spec), (w, w_spec))
    assert codes == [f"u8[{11008 * 8192 // 2 // 2}]"]  # two to a byte, and split along y
    assert compiled.temporary_bytes < 11008 * 4096  # a widened shard would be twice this


@pytest.mark.plugin
@needs_the_plugin
@each_kind
def test_the_shards_of_a_gated_pair_read_codes(target, kind):
    w = quantized_spec((4096, 57344), "int4", (128, 1)), P(None, "y")
    x, bias = (spec("bfloat16", 64, 4096), P("x")), (spec("bfloat16", 57344), P("y"))
    assert compiled_for_eight(kind, gated, x, w, w, bias)[1] == [f"u8[{4096 * 28672 // 2}]"] * 2
