"""`expert_mlp` and its gradients, held to a dense layer in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import details
from expert_support import (
    GATED,
    GATHERS,
    assert_near,
    count_in,
    dense_layer,
    layer_operands,
    with_cotangents,
)
from jax import lax
from meshes import each_kind, make_mesh
from support import MARKS, assert_same, gaussian, on_cpu, spec, widened

from jax_gemm import accelerate, expert_mlp, quantize

each_route = pytest.mark.parametrize(
    ("implementation", "dtype"),
    [
        (None, "float64"),
        ("host", "float32"),
        pytest.param(None, "bfloat16", marks=pytest.mark.gpu),
        pytest.param("hopper", "bfloat16", marks=MARKS["hopper"]),
        pytest.param("mma", "float16", marks=MARKS["mma"]),
    ],
)


def layer_of(experts, **options):
    def layer(x, w_in, w_out, weights, b_in=None, b_out=None):
        return expert_mlp(x, w_in, w_out, experts, weights, b_in=b_in, b_out=b_out, **options)

    return layer


def dense_with_cotangents(operands, experts, **options):
    dense = with_cotangents(functools.partial(dense_layer, experts=experts, **options))
    return on_cpu(dense, *map(widened, operands))


def biases(operands):
    return [gaussian(w.shape[::2], w.dtype.name, 5) for w in operands[1:3]]


ROUTINGS = {
    "random": lambda x: x,
    "idle experts": lambda x: x // 2 * 2,
    "all on one": lambda x: 0 * x + 3,
    "out of range": lambda x: 2 * x - 2,
    "none in range": lambda x: x + 5,
}


@each_route
def test_any_routing(implementation, dtype):
    operands, experts = layer_operands(dtype, 75, width=72, hidden=40)

    @jax.jit
    def ours(experts, *operands):
        return with_cotangents(layer_of(experts, implementation=implementation))(*operands)

    for routing in ROUTINGS.values():
        actual = ours(routing(experts), *operands)
        assert {x.dtype.name for x in actual} == {dtype}
        assert_near(actual, dense_with_cotangents(operands, routing(experts)), dtype)


@pytest.mark.parametrize(
    ("pairing", "activation"),
    [("halves", jax.nn.gelu), ("interleaved", jax.nn.silu), (None, lambda x: jax.nn.relu(x) ** 2)],
)
@each_route
def test_activations_gates_and_biases(implementation, dtype, pairing, activation):
    operands, experts = layer_operands(dtype, 50, width=40, hidden=32, gates=bool(pairing))
    operands, experts = [*operands, *biases(operands)], experts - 1
    options = {"activation": activation, "interleaved": pairing == "interleaved"}
    ours = with_cotangents(layer_of(experts, implementation=implementation, **options))
    expected = dense_with_cotangents(operands, experts, pairing=pairing, activation=activation)
    assert_near(jax.jit(ours)(*operands), expected, dtype)


@each_route
def test_one_token_eagerly(implementation, dtype):
    (x, w_in, w_out, weights), experts = layer_operands(dtype, 1, width=64, hidden=24)
    operands = x[0], w_in, w_out, weights[0]
    actual = with_cotangents(layer_of(experts[0], implementation=implementation))(*operands)
    assert_near(actual, dense_with_cotangents(operands, experts[0]), dtype)


@each_route
def test_quantized_weights(implementation, dtype):
    (x, *stacks, weights), experts = layer_operands(dtype, 20, width=128, hidden=64)
    stacks = [quantize(w, "int4", (1, 32, 1)) for w in stacks]
    layer = layer_of(experts, implementation=implementation)
    actual = jax.jit(with_cotangents(lambda x, weights: layer(x, *stacks, weights)))(x, weights)
    expected = dense_with_cotangents([x, *(w.dequantize() for w in stacks), weights], experts)
    assert_near(actual, [expected[at] for at in (0, 1, 4)], dtype)


def test_the_scales_of_quantized_weights_have_gradients():
    (x, w_in, w_out, weights), experts = layer_operands("float64")
    codes = quantize(w_in, "int8", (1, 8, 1))

    def of_scales(layer, scales):
        return layer(x, type(codes)(codes.values, scales), w_out, weights)

    def dense(x, w_in, *rest):
        return dense_layer(x, w_in.dequantize(), *rest, experts=experts)

    each = (with_cotangents(functools.partial(of_scales, y)) for y in (layer_of(experts), dense))
    assert_near(*(on_cpu(y, codes.scales) for y in each), "float64")


def test_what_no_token_was_sent_to_reaches_nothing():
    operands, experts = layer_operands("float32")
    operands, experts = [*operands, *biases(operands)], np.where(experts == 4, -1, experts)
    expected = dense_with_cotangents(operands, experts)
    for at in (1, 2, 4, 5):
        operands[at][4] = np.nan
    operands[3][experts < 0] = np.nan
    assert_near(jax.jit(with_cotangents(layer_of(experts)))(*operands), expected, "float32")


def test_batch_axes_vmap_and_a_second_derivative():
    (x, w_in, w_out, weights), experts = layer_operands("float64", 12)
    x, weights, experts = (y.reshape(3, 4, -1) for y in (x, weights, experts))
    expected = on_cpu(functools.partial(dense_layer, experts=experts), x, w_in, w_out, weights)
    mapped = jax.vmap(expert_mlp, (0, None, None, 0, 0))
    for layer in (expert_mlp, mapped, accelerate(mapped, implementation="native")):
        assert_near(jax.jit(layer)(x, w_in, w_out, experts, weights), expected, "float64")

    def twice(layer):
        first = jax.grad(lambda x: (layer(x, w_in, w_out, weights) ** 2).sum())
        return on_cpu(jax.grad(lambda x: (first(x) ** 2).sum()), x)

    dense = functools.partial(dense_layer, experts=experts)
    assert_near(twice(layer_of(experts, implementation="host")), twice(dense), "float64")


def test_an_activation_with_a_parameter():
    operands, experts = layer_operands("float64")

    def of_slopes(make, slopes):
        return make(activation=lambda x: jnp.where(x > 0, x, slopes * x))(*operands)

    makers = (functools.partial(layer_of, experts),)
    makers += (functools.partial(functools.partial, dense_layer, experts=experts),)
    each = (with_cotangents(functools.partial(of_slopes, x)) for x in makers)
    assert_near(*(on_cpu(x, np.linspace(0, 1, 8)) for x in each), "float64")


def test_an_activation_is_read_anew_if_it_holds_arrays():
    operands, experts = layer_operands("float64")
    held = [jnp.ones(8)]
    layer = layer_of(experts, activation=lambda x: x * held[0])
    before, held[0] = layer(*operands), 2 * held[0]
    assert_same(layer(*operands), 2 * before)


@pytest.mark.parametrize("implementation", (None, "host"))
def test_under_strict_promotion(implementation):
    operands, experts = layer_operands("bfloat16")
    operands = [*operands[:3], operands[3].astype("float32"), *biases(operands)]
    expected = dense_with_cotangents(operands, experts)
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        actual = on_cpu(
            with_cotangents(layer_of(experts, implementation=implementation)), *operands
        )
    assert_near(actual, expected, "bfloat16")


@pytest.mark.parametrize("x64", (False, True))
def test_exported_for_any_number_of_tokens(x64):
    (x, w_in, w_out, weights), experts = layer_operands("float32")
    expected = dense_with_cotangents([x, w_in, w_out, weights], experts)[0]
    with jax.enable_x64(x64):
        types = jax.export.symbolic_args_specs((x, experts, weights), "t, _")
        layer = jax.jit(lambda x, *routes: expert_mlp(x, w_in, w_out, *routes))
        actual = jax.export.export(layer)(*types).call(x, experts, weights)
    assert_near(actual, expected, "float32")


@pytest.mark.parametrize("shape", [(0, 3), (4, 0)])
def test_no_pairs(shape):
    (x, w_in, w_out, weights), experts = layer_operands("float32", *shape)
    assert_same(expert_mlp(x, w_in, w_out, experts, weights), np.zeros_like(x))


@pytest.mark.parametrize("implementation", (None, "host"))
def test_expert_parallelism(implementation):
    operands, experts = layer_operands("float32", 40, count=6)
    operands, tokens, held = [*operands, *biases(operands)], jax.P("x"), jax.P("y")
    specs = (tokens, tokens, held, held, tokens, held, held)

    @functools.partial(jax.shard_map, mesh=make_mesh("auto"), in_specs=specs, out_specs=tokens)
    def layer(experts, *own):
        options = {"group_offset": 3 * lax.axis_index("y"), "implementation": implementation}
        return lax.psum(layer_of(experts, **options)(*own), "y")

    actual = jax.jit(with_cotangents(functools.partial(layer, experts)))(*operands)
    assert_near(actual, dense_with_cotangents(operands, experts), "float32")


@each_kind
def test_on_a_mesh(kind):
    operands, experts = layer_operands("float32", 40, count=4)
    expected, specs = dense_with_cotangents(operands, experts), map(jax.P, "xyyxx")
    with jax.set_mesh(make_mesh(kind)):
        *placed, chosen = map(jax.device_put, (*operands, experts), specs)

        def both(chosen, *operands):
            result, pull_back = jax.vjp(layer_of(chosen, implementation="host"), *operands)
            signs = np.sign(gaussian(result.shape, seed=9))
            return result, *pull_back(jnp.zeros_like(result) + signs)

        assert_near(jax.jit(both)(chosen, *placed), expected, "float32")


@pytest.mark.parametrize("card", ["sm_80", "sm_89", "sm_90"])
def test_a_training_batch_gathers_in_its_kernels(target, card):
    target(card)
    shapes = (16384, 2048), (64, 2048, 1536), (64, 768, 2048), (16384, 8)
    operands = spec("int32", 16384, 8), *(spec("bfloat16", *x) for x in shapes)
    step = jax.grad(
        lambda experts, *x: layer_of(experts)(*x).sum(dtype="float32") ** 2, range(1, 5)
    )
    assert count_in(GATHERS, step, *operands) == 4 and count_in(GATED, step, *operands) == 1


def test_decoding_reads_the_codes(target):
    shapes = (64, 2048, 1536), (64, 768, 2048)
    stacks = jax.eval_shape(
        lambda *w: [quantize(x, "int4", (1, 128, 1)) for x in w],
        *(spec("bfloat16", *x) for x in shapes),
    )
    operands = spec("bfloat16", 4, 2048), *stacks, spec("int32", 4, 8), spec("float32", 4, 8)
    assert ["as int4" in x for x in details(expert_mlp, *operands)] == [True, True]


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": np.ones((4, 5))}, ValueError, r"x has the shape \(4, 5\), but must end in 6"),
        ({"x": np.ones((4, 6), "int32")}, TypeError, "x has the type int32"),
        ({"x": None}, TypeError, "x is a NoneType"),
        ({"w_in": np.ones((6, 8))}, ValueError, "w_in has the shape .* a matrix for each expert"),
        ({"w_in": np.ones((3, 6, 8), "int8")}, TypeError, "w_in has the type int8.* or Quantized"),
        ({"w_out": np.ones((3, 5, 6))}, ValueError, "w_out has the shape .* 8 rows or half that"),
        ({"w_out": np.ones((2, 4, 6))}, ValueError, "w_out has the shape .* 3 matrices"),
        ({"experts": np.ones((4, 2))}, TypeError, "experts has the type float64"),
        ({"experts": [0, 1, 2, 0]}, ValueError, "experts has the shape .* a row for each token"),
        ({"weights": np.ones((4, 1))}, ValueError, r"weights has the shape .* must have \(4, 2\)"),
        ({"b_in": np.ones((3, 4))}, ValueError, r"b_in has the shape .* must have \(3, 8\)"),
        ({"b_out": np.ones(6)}, ValueError, r"b_out has the shape .* must have \(3, 6\)"),
        ({"group_offset": [0, 1]}, ValueError, "group_offset has the shape .* one integer"),
        ({"activation": "silu"}, TypeError, "activation is 'silu', but must be a function"),
        ({"activation": jnp.sum}, ValueError, "activation must be elementwise"),
        ({"interleaved": 1}, TypeError, "interleaved is 1"),
        ({"interleaved": True, "w_out": np.ones((3, 8, 6))}, ValueError, "w_in .* interleaved"),
        ({"implementation": "fast"}, ValueError, "unknown implementation 'fast'"),
    ],
)
def test_bad_input(change, error, words):
    good = {"x": (4, 6), "w_in": (3, 6, 8), "w_out": (3, 4, 6), "weights": (4, 2)}
    good = {name: np.ones(x) for name, x in good.items()} | {"experts": np.ones((4, 2), "int32")}
    with pytest.raises(error, match=f"expert_mlp: {words}"):
        expert_mlp(**good | change)
