"""`accelerate` finds the gathers and the scatters around ragged products, and changes no result."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import native
from expert_support import (
    COMBINES,
    DISPATCHES,
    GATED,
    GATHERS,
    PERMUTES,
    assert_near,
    by_einsum,
    by_scatter_add,
    by_segment_sum,
    count_in,
    dense_layer,
    gated,
    layer_operands,
    plain_layer,
    with_cotangents,
)
from jax import lax
from meshes import make_mesh
from narrow_support import codes_read, quantized_spec
from support import (
    assert_same_trees,
    each_implementation,
    integers,
    lowered_text,
    on_cpu,
    run_python,
    spec,
    widened,
)
from xla_gpu import Compiled, needs_the_plugin

import jax_gemm
from jax_gemm.lowering.routes import dry_run

WAYS = list(zip(itertools.cycle(DISPATCHES), COMBINES))
each_way = pytest.mark.parametrize(("dispatch", "combine"), WAYS)
SIZES = np.array([5, 0, 7], "int32")


def expected_of(operands, **options):
    return on_cpu(
        with_cotangents(functools.partial(dense_layer, **options)), *map(widened, operands)
    )


def large_layer(tokens=8192, **ways):
    def layer(x, w_in, w_out, weights, experts):
        return plain_layer(x, w_in, w_out, weights, experts=experts, **ways)

    shapes = (tokens, 2048), (64, 2048, 1536), (64, 768, 2048), (tokens, 8)
    return layer, (*(spec("bfloat16", *x) for x in shapes), spec("int32", tokens, 8))


def gradients(layer):
    return jax.grad(lambda *x: (layer(*x).astype("float32") ** 2).mean(), range(4))


@each_way
@each_implementation(("host", "hopper", "mma"))
def test_a_layer_and_its_gradients(implementation, dispatch, combine):
    dtype = "float32" if implementation == "host" else "bfloat16"
    operands, experts = layer_operands(dtype, 75, width=72, hidden=32)
    options = {
        "experts": experts,
        "pairing": ("halves", "interleaved")[COMBINES.index(combine) % 2],
    }
    layer = functools.partial(plain_layer, dispatch=dispatch, combine=combine, **options)
    ours = native(with_cotangents(layer), implementation)
    assert count_in(GATHERS, ours, *operands) >= 2 and count_in(GATED, ours, *operands) == 1
    assert_near(jax.jit(ours)(*operands), expected_of(operands, **options), dtype)


@each_way
def test_by_default_every_product_beside_a_move_reads_through_it(target, dispatch, combine):
    layer, operands = large_layer(dispatch=dispatch, combine=combine)
    assert count_in(GATHERS, jax_gemm.accelerate(layer), *operands) == 1
    assert count_in(GATED, jax_gemm.accelerate(layer), *operands) == 1
    ours = jax_gemm.accelerate(gradients(layer))
    assert (
        sum(x.calls for x in jax_gemm.explain(ours)(*operands).products if GATHERS in x.details)
        == 4
    )


@pytest.mark.plugin
@needs_the_plugin
@each_way
def test_by_default_no_scatter_of_rows_is_left(target, dispatch, combine):
    layer, operands = large_layer(dispatch=dispatch, combine=combine)
    compiled = Compiled(jax_gemm.accelerate(gradients(layer)), *operands)
    shapes = (
        x.shape
        for body in compiled.computations.values()
        for x in body.values()
        if x.opcode == "scatter"
    )
    assert not any("2048]" in shape for shape in shapes)
    assert (
        compiled.temporary_bytes < 2.5 * 8192 * 8 * 2048 * 2
    )  # a gathered copy takes one of these


def test_beside_very_wide_experts_a_gathered_copy_costs_less(target):
    def product(x, w, sizes, index):
        return lax.ragged_dot(x[index], w, sizes)

    for columns, count in ((1024, 1), (28672, 0)):
        operands = spec("bfloat16", 8192, 4096), spec("bfloat16", 8, 4096, columns)
        operands += spec("int32", 8), spec("int32", 16384)
        assert count_in(GATHERS, jax_gemm.accelerate(product), *operands) == count


def test_enable_finds_them_whatever_the_order_of_grad(target):
    layer, operands = large_layer()
    with jax_gemm.enable():
        assert count_in(GATHERS, gradients(layer), *operands) == 4


def test_rows_are_stored_through_a_permutation_only_if_they_are_wanted_in_that_order(target):
    def unsorted(rows, w, sizes, keys):
        return lax.ragged_dot(rows, w, sizes)[jnp.argsort(keys)]

    operands = spec("bfloat16", 2**16, 768), spec("bfloat16", 8, 768, 2048)
    operands += spec("int32", 8), spec("int32", 2**16)
    assert count_in(PERMUTES, jax_gemm.accelerate(unsorted), *operands) == 1
    summed = jax_gemm.accelerate(lambda *x: unsorted(*x).reshape(-1, 8, 2048).sum(1))
    assert count_in(PERMUTES, summed, *operands) == 0


def test_rows_that_are_stored_in_any_case_are_not_gathered_again():
    def product(x, w, index):
        return lax.ragged_dot(rows := x[index], w, SIZES), rows

    operands = spec("float32", 4, 8), spec("float32", 3, 8, 8), spec("int32", 12)
    assert count_in(GATHERS, native(product), *operands) == 0
    assert count_in(GATHERS, native(lambda *x: product(*x)[0]), *operands) == 1


INDICES = {
    "a permutation": lambda keys: jnp.argsort(keys),
    "its inverse": lambda keys: jnp.argsort(jnp.argsort(keys)),
    "each row twice": lambda keys: jnp.argsort(keys) // 2,
    "by remainders": lambda keys: jnp.argsort(keys) % 4,
    "uneven": lambda keys: jnp.argsort(keys) // 5,
    "shifted out of range": lambda keys: jnp.argsort(keys) + 1,
    "negative": lambda keys: jnp.argsort(keys) - 12,
    "two permutations added": lambda keys: (jnp.argsort(keys) + jnp.argsort(-keys % 5)) % 12,
    "a part read twice": lambda keys: jnp.argsort(keys)[jnp.arange(12) // 2],
    "wrapped around": lambda keys: (jnp.argsort(keys) * 64).astype("uint8") // 64,
    "sorted keys": lambda keys: jnp.sort(keys),
    "unknown": lambda keys: keys,
}


@pytest.mark.parametrize("mode", ("fill", "clip"))
@pytest.mark.parametrize("name", INDICES)
def test_any_index_moves_what_it_does_in_jax(name, mode):
    keys = np.array([3, 3, 11, -1, 0, 40, 2, 2, -30, 5, 3, 1], "int32")
    x, w = integers((12, 8), "float32"), integers((3, 8, 8), "float32")

    def moves(x, w, keys):
        index, product = (
            INDICES[name](keys),
            functools.partial(lax.ragged_dot, rhs=w, group_sizes=SIZES),
        )
        found = [product(x + 9).at[index].get(mode=mode)]
        for count in (12, 6, 4):
            zeros = jnp.zeros((count, 8), x.dtype)
            found += [
                product(x[:count].at[index].get(mode=mode, fill_value=2)),
                zeros.at[index].add(product(x + count), mode=mode),
                x[:count].at[index].add(product(x - count), mode=mode),
            ]
        return *found, product(jnp.zeros_like(x).at[index].add(x * x[:, :1], mode=mode))

    assert_same_trees(jax.jit(native(moves))(x, w, keys), on_cpu(moves, x, w, keys))


CUTS = {
    "split": (lambda y: jnp.split(y, 2, 1), 1),
    "exchanged": (lambda y: (y[:, 8:], y[:, :8]), 1),
    "by two rows": (lambda y: jnp.unstack(y.reshape(12, 2, 8), axis=1), 1),
    "by pairs": (lambda y: (lambda z: (z[..., 1], z[..., 0]))(y.reshape(12, 8, 2)), 1),
    "after a bias": (lambda y: jnp.split(y + jnp.arange(16.0, dtype=y.dtype), 2, 1), 1),
    "after a square and a cast": (lambda y: jnp.split((y * y).astype("float64"), 2, 1), 1),
    "after a bias for each row": (lambda y: jnp.split(y + np.eye(12, 16, dtype="f"), 2, 1), 0),
    "overlapping": (lambda y: (y[:, :8], y[:, 4:12]), 0),
    "across rows": (lambda y: jnp.unstack(y.reshape(2, 12, 8)), 0),
    "also used whole": (lambda y: (y[:, :8], y[:, 8:] + y.sum()), 0),
}


@pytest.mark.parametrize("name", CUTS)
def test_two_products_are_cut_out_of_one_only_by_halves_or_by_turns(name):
    cut, count = CUTS[name]

    def layer(x, w):
        gate, up = cut(lax.ragged_dot(x, w, SIZES))
        return jax.nn.relu(gate) * up

    operands = integers((12, 4), "float32"), integers((3, 4, 16), "float32")
    assert count_in(GATED, native(layer), *operands) == count
    assert_same_trees(jax.jit(native(layer))(*operands), on_cpu(layer, *operands))


def test_a_bias_that_is_a_literal_is_cut_too():
    code = """
        import jax, jax.numpy as jnp, numpy as np, jax_gemm

        def layer(x, w):
            sums = jax.lax.ragged_dot(x, w, np.int32([4])) + np.arange(16, dtype="float32")[None]
            gate, up = jnp.split(sums, 2, 1)
            return jax.nn.relu(gate) * up

        operands = np.ones((4, 3), "float32"), np.ones((1, 3, 16), "float32")
        ours = jax_gemm.accelerate(layer, implementation="host")
        assert "a second product" in str(jax_gemm.explain(ours)(*operands))
        np.testing.assert_array_equal(jax.jit(ours)(*operands), layer(*operands))
    """
    run_python(code, JAX_PLATFORMS="cpu", JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS="1")


@pytest.mark.parametrize(("implementation", "of_two"), [(None, 2), ("hopper", 1)])
def test_codes_are_read_where_gate_and_up_cannot_be_fused_whole(target, implementation, of_two):
    """No gated tile of two operands' codes can store fp8. By name, it widens one to stay fused."""

    def layer(dtype, x, w, sizes):
        rows = x.dequantize() if isinstance(x, jax_gemm.Quantized) else x
        return gated(lax.ragged_dot(rows, w.dequantize().mT, sizes)).astype(dtype)

    def read(dtype, *operands):
        ours = native(functools.partial(layer, dtype), implementation)
        return codes_read(ours, *operands, spec("int32", 8))

    fp8, odd_halves = "float8_e4m3fn", quantized_spec((8, 2784, 2048), "int4", (1, 1, 128))
    assert read("bfloat16", spec("bfloat16", 64, 2048), odd_halves) == [1]
    x = quantized_spec((4096, 2048), fp8, (1, 128))
    assert read(fp8, x, quantized_spec((8, 2816, 2048), fp8, (1, 128, 128))) == [of_two]


STACKS = {
    "split": (lambda w: jnp.split(w, 2, 2), "halves"),
    "exchanged": (lambda w: (w[..., 8:], w[..., :8]), "halves"),
    "by turns": (lambda w: (w[..., 1::2], w[..., ::2]), "interleaved"),
    "overlapping": (lambda w: (w[..., :8], w[..., 4:12]), None),
    "of two arrays": (lambda w: (w[..., :8], (2 * w)[..., 8:]), None),
}


@pytest.mark.parametrize("name", STACKS)
def test_two_stacks_that_are_cut_from_one_are_read_in_place(monkeypatch, name):
    cut, pairing = STACKS[name]

    def layer(x, w):
        gate, up = (lax.ragged_dot(x, each, SIZES) for each in cut(w))
        return jax.nn.relu(gate) * up

    operands = integers((12, 8), "bfloat16") // 2, integers((3, 8, 16), "bfloat16")
    assert_same_trees(jax.jit(native(layer))(*operands), on_cpu(layer, *operands))
    monkeypatch.setenv("JAX_GEMM_TARGET", "sm_90")
    with dry_run() as decisions:
        lowered_text(native(layer, "hopper"), *operands)
    assert [(x.choice.problem.is_gated, x.choice.problem.pairing) for x in decisions] == [
        (True, pairing)
    ]


def test_a_factor_is_not_moved_past_a_sum_of_float16():
    def product(x, w, scales, index):
        return lax.ragged_dot(x[index] * scales, w, SIZES)

    for dtype, count in (("float16", 0), ("bfloat16", 1)):
        operands = spec(dtype, 4, 8), spec(dtype, 3, 8, 8), spec(dtype, 12, 1), spec("int32", 12)
        assert count_in(GATHERS, native(product), *operands) == count


@each_implementation(("host", "hopper"))
def test_in_a_loop_over_stacked_weights_with_donation_and_remat(implementation):
    dtype = "float32" if implementation == "host" else "bfloat16"
    (x, w_in, w_out, weights), experts = layer_operands(dtype, 48, width=64, hidden=32)
    stacks = [np.stack([w, w[::-1]]) for w in (w_in, w_out)]

    def model(layer, x, w_in, w_out, weights):
        def step(x, w):
            return x + layer(x, *w, weights / 4, experts=experts), None

        return lax.scan(jax.checkpoint(step), x, (w_in, w_out))[0]

    ours, dense = (with_cotangents(functools.partial(model, y)) for y in (plain_layer, dense_layer))
    ours, operands = native(ours, implementation), (x, *stacks, weights)
    assert count_in(GATHERS, ours, *operands) >= 3
    actual = jax.jit(ours, donate_argnums=(0, 1))(*map(jnp.array, operands))
    assert_near(actual, on_cpu(dense, *map(widened, operands)), dtype)


def test_transformations_outside_accelerate():
    operands, experts = layer_operands("float64")
    ours = native(functools.partial(plain_layer, experts=experts, combine=by_scatter_add))
    dense = functools.partial(dense_layer, experts=experts)

    def transformed(layer, x, *rest):
        batch = jax.vmap(lambda x: layer(x, *rest))(jnp.stack([x, -x]))
        return batch, with_cotangents(layer)(x, *rest), jax.jvp(layer, (x, *rest), (x, *rest))

    actual, expected = (on_cpu(functools.partial(transformed, x), *operands) for x in (ours, dense))
    assert_near(actual, expected, "float64")


@pytest.mark.parametrize("combine", (by_einsum, by_segment_sum))
def test_on_a_mesh(combine):
    operands, experts = layer_operands("float32", 40, count=4)
    mesh, specs = make_mesh("auto"), (jax.P("x"), jax.P("y"), jax.P("y"), jax.P("x"))
    placed = [
        jax.device_put(x, jax.NamedSharding(mesh, y)) for x, y in zip(operands, specs, strict=True)
    ]
    ours = native(with_cotangents(functools.partial(plain_layer, experts=experts, combine=combine)))
    assert_near(jax.jit(ours)(*placed), expected_of(operands, experts=experts), "float32")


def test_inside_shard_map():
    operands, experts = layer_operands("float32", 40)
    specs = (jax.P("x"), jax.P(), jax.P(), jax.P("x"), jax.P("x"))

    @functools.partial(jax.shard_map, mesh=make_mesh("auto"), in_specs=specs, out_specs=jax.P("x"))
    def layer(x, w_in, w_out, weights, experts):
        return plain_layer(
            x, *lax.pcast((w_in, w_out), "x", to="varying"), weights, experts=experts
        )

    ours = native(lambda *x: layer(*x, experts))
    assert count_in(GATHERS, ours, *operands) == 1
    assert_near(jax.jit(ours)(*operands), expected_of(operands, experts=experts)[0], "float32")
