"""The quantised operands that are found in plain code reach a kernel as codes."""

import jax
import jax.numpy as jnp
import pytest
from accelerate_support import assert_close_trees, native
from narrow_support import codes_read
from rewriting.test_widening import I8, SPELLINGS, X, quantised_by_qwix, qwix
from support import gaussian, on_cpu, spec
from xla_gpu import Compiled, needs_the_plugin

import jax_gemm

# Their scales vary within 16 neighbours along both axes.
FINELY_SCALED = ("flattened", "square blocks")


def product_with(name):
    weights, parts, _ = SPELLINGS[name]
    return lambda x, *parts: x @ weights(*parts), [X, *parts]


def qwix_weights(dtype, **options):
    narrow = quantised_by_qwix(gaussian((256, 128), seed=1), dtype, channelwise_axes=[1], **options)
    return qwix().dot, [gaussian((3, 256), "bfloat16") / 16, narrow]


def qwix_blocks(dtype):
    a = quantised_by_qwix(gaussian((3, 256)) / 16, dtype, channelwise_axes=[0], tiled_axes={1: 128})
    b = quantised_by_qwix(gaussian((256, 384), seed=1), dtype, tiled_axes={0: 128, 1: 128})
    return qwix().dot, [a, b]


FROM_QWIX = {
    "int4 weights": (lambda: qwix_weights(jnp.int4, tiled_axes={0: 32}), 1),
    "int8 weights": (lambda: qwix_weights(jnp.int8), 1),
    "int8 blocks": (lambda: qwix_blocks(jnp.int8), 2),
    "fp8 blocks": (lambda: qwix_blocks(jnp.float8_e4m3fn), 2),
}
each_from_qwix = pytest.mark.parametrize(("made", "count"), FROM_QWIX.values(), ids=FROM_QWIX)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_read_as_codes(target, name):
    function, operands = product_with(name)
    assert codes_read(native(function, "mma"), *operands) == [name not in FINELY_SCALED]


def test_codes_that_are_not_even_cast(target):
    assert codes_read(native(lambda x, codes: x @ codes.T, "mma"), X, I8.T) == [1]


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPELLINGS)
def test_the_values_of_a_spelling(name):
    function, operands = product_with(name)
    operands = jax.device_get(operands)
    actual, expected = jax.jit(native(function, "mma"))(*operands), on_cpu(function, *operands)
    size = abs(expected).max()
    assert_close_trees(actual / size, expected / size, 2e-3)  # it is multiplied as TF32


@each_from_qwix
def test_the_output_of_qwix_is_read_as_codes(target, made, count):
    function, operands = made()
    assert codes_read(native(function, "hopper"), *operands) == [count]


@pytest.mark.gpu
@pytest.mark.hopper
@each_from_qwix
def test_the_values_of_the_output_of_qwix(made, count):
    function, operands = jax.device_get(made())
    assert_close_trees(
        jax.jit(native(function, "hopper"))(*operands), on_cpu(function, *operands), 0.03
    )


@pytest.mark.plugin
@needs_the_plugin
def test_adapters_train_over_stacked_weights_that_are_never_widened(target):
    def loss(adapters, x, codes, scales):
        def layer(x, each):
            (down, up), w, s = each
            return jnp.tanh(x @ (w.astype(s.dtype) * jnp.repeat(s, 128, 0)) + x @ down @ up), None

        return jax.lax.scan(layer, x, (adapters, codes, scales))[0].astype("float32").sum()

    layers, side = 8, 4096
    adapters = spec("bfloat16", layers, side, 8), spec("bfloat16", layers, 8, side)
    weights = spec("int4", layers, side, side), spec("bfloat16", layers, side // 128, side)
    with jax_gemm.enable(implementation="native"):
        compiled = Compiled(jax.grad(loss), adapters, spec("bfloat16", 32, side), *weights)
    assert compiled.temporary_bytes < side * side * 2
