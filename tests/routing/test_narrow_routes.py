"""When a product reads the codes of a quantised operand, and when it takes the widened array."""

import functools
import json

import jax
import jax.numpy as jnp
import pytest
from accelerate_support import details, products
from narrow_support import codes_read, quantized_spec
from support import chosen, lowered_text, matmul_on, spec
from xla_gpu import Compiled, compiled_for_h100, needs_the_plugin

import jax_gemm
from jax_gemm.model.device import TARGETS
from jax_gemm.routing import tuning_file, tunings
from jax_gemm.routing.request import Pinned
from jax_gemm.routing.tuning_file import Tuning

pytestmark = pytest.mark.usefixtures("target")
K, N, FP8 = 4096, 8192, "float8_e4m3fn"
X, INT4 = spec("bfloat16", 16, K), quantized_spec((K, N), "int4", (128, 1))
native = matmul_on("native")


def fp8_pair(wide="bfloat16", group=128):
    a = quantized_spec((4096, K), FP8, (1, group), wide)
    return a, quantized_spec((N, K), FP8, (128, group), wide)


def by_transposed(implementation, **options):
    return functools.partial(jax_gemm.einsum, "mk,nk->mn", implementation=implementation, **options)


@pytest.mark.parametrize(
    ("name", "implementation"),
    [*((x, "native") for x in TARGETS), *((x, None) for x in TARGETS if TARGETS[x].listed_card)],
)
def test_the_codes_are_read_on_every_card(target, name, implementation):
    target(name)
    (product,) = products(matmul_on(implementation), X, INT4)
    assert product.implementation == ("hopper" if name == "sm_90" else "mma")
    assert "reads the second operand as int4 in groups of 128" in product.details


@pytest.mark.parametrize(
    ("rows", "weights", "count"),
    [
        (1, INT4, 1),
        (256, INT4, 1),
        (16384, INT4, 0),  # the widening is a small part of so long a product
        (16, quantized_spec((8192, 28672), "int8", (0, 1)), 1),
    ],
)
def test_the_default_reads_codes_where_that_clearly_wins(rows, weights, count):
    assert codes_read(jax_gemm.matmul, spec("bfloat16", rows, weights.shape[0]), weights) == [count]


def by_columns(x, codes, scales):
    return x @ (codes.astype(x.dtype) * scales)


def column_operands(scales_shape, rows=512):
    return (
        spec("bfloat16", rows, K),
        spec("int8", K, scales_shape[-1]),
        spec("bfloat16", *scales_shape),
    )


@pytest.mark.parametrize(
    ("operands", "count"),
    [
        (column_operands((1024,), rows=16), 0),
        (column_operands((1, 1024), rows=16), 1),
        (column_operands((4225,), rows=2), 0),
    ],
    ids=["fused by XLA", "stored by XLA", "odd"],
)
def test_the_default_counts_on_xla_widening_as_it_loads(operands, count):
    assert codes_read(jax_gemm.accelerate(by_columns), *operands) == [count]


@pytest.mark.plugin
@needs_the_plugin
@pytest.mark.parametrize(("shape", "is_stored"), [((N,), False), ((1, N), True)])
def test_xla_stores_the_widened_weights_if_it_must_reshape_the_scales(shape, is_stored):
    program = compiled_for_h100(by_columns, *column_operands(shape))
    assert (program.memory_analysis().temp_size_in_bytes >= 2 * K * N) == is_stored


@pytest.mark.parametrize(("m", "k", "expected"), [(667, 2688, "xla"), (16384, 1024, "hopper")])
def test_a_result_in_fp8_is_fused_only_where_the_pass_is_much_of_the_time(m, k, expected):
    def layer(x, w):
        return (jax.nn.gelu(x @ w) * 0.25).astype(FP8)

    operands = spec("bfloat16", m, k), spec("bfloat16", k, 9088)
    assert chosen(jax_gemm.accelerate(layer), *operands) == [expected]


def test_the_default_multiplies_fp8_blocks_as_they_are():
    assert codes_read(by_transposed(None), *fp8_pair()) == [2]


@pytest.mark.parametrize("narrow", ["", "b"])
def test_the_default_obeys_a_tuning(monkeypatch, tmp_path, narrow):
    monkeypatch.setenv("JAX_GEMM_TUNING_FILE", str(tmp_path / "tuning.json"))
    with tunings.surveying({}) as survey:
        products(jax_gemm.matmul, X, INT4)
    ((key, met),) = survey.met.items()
    tuning_file.store(met.device.name, {key: Tuning("hopper", False, None, narrow=narrow)})
    (entry,) = json.loads(tuning_file.path().read_text())["cards"][met.device.name].values()
    assert entry.get("narrow") == (narrow or None)
    assert chosen(jax_gemm.matmul, X, INT4) == ["hopper"]
    assert codes_read(jax_gemm.matmul, X, INT4) == [len(narrow)]
    (other,) = products(jax_gemm.matmul, X, quantized_spec((K, N), "int4", (32, 1)))
    assert "estimated" in other.reason


@pytest.mark.parametrize(
    ("operands", "options", "count"),
    [
        (fp8_pair(), {}, 2),
        (fp8_pair(), {"precision": "highest"}, 1),
        (fp8_pair(), {"preferred_element_type": "float32"}, 1),
        (fp8_pair("float16"), {}, 1),
        (fp8_pair(group=64), {}, 1),
    ],
)
def test_fp8_is_multiplied_as_it_is_only_where_its_sums_will_do(operands, options, count):
    assert codes_read(by_transposed("hopper", **options), *operands) == [count]


@pytest.mark.parametrize(
    ("sums", "step", "count"),
    [("float32", jnp.multiply, 2), ("float32", jnp.subtract, 1), ("bfloat16", jnp.subtract, 2)],
)
def test_no_step_may_magnify_the_error_of_fp8_sums(sums, step, count):
    def layer(a, b, c):
        return step(by_transposed(None, preferred_element_type=sums)(a, b), c).astype("bfloat16")

    ours = jax_gemm.accelerate(layer, implementation="hopper")
    assert codes_read(ours, *fp8_pair(), spec(sums, 4096, N)) == [count]


@pytest.mark.parametrize(
    ("x", "weights", "options"),
    [
        (X, quantized_spec((K, N), "int4", (8, 1)), {}),
        (X, quantized_spec((K, 1), "int4", (128, 1)), {}),
        (X, INT4, {"batch_invariant": True}),
        (spec("float32", 1, K), quantized_spec((K, N), "int4", (128, 1), "float32"), {}),
        (spec("float32", 16, K), INT4, {"precision": "highest"}),
        (X, quantized_spec((K, N), "int4", (128, 1), "float64"), {}),
        (
            spec("float16", 16, 4000),
            quantized_spec((4000, N), "uint8", (0, 1), "float16", "uint8"),
            {},
        ),
    ],
    ids=[
        "small groups",
        "one column",
        "invariant",
        "a float32 row",
        "highest",
        "float64",
        "padded float16",
    ],
)
def test_what_no_kernel_widens_runs_on_the_widened_array(x, weights, options):
    assert codes_read(matmul_on("native", **options), x, weights) == [0]


def test_a_gate_that_is_stored_otherwise_is_not_read_as_the_first_product_is():
    def gated(x, up, gate):
        return jax.nn.silu(jax_gemm.matmul(x, up)) * jax_gemm.matmul(x, gate)

    ours = jax_gemm.accelerate(gated, implementation="mma")
    (alike,) = details(ours, X, INT4, INT4)
    assert "a second product" in alike and "reads the" in alike
    for gate in (quantized_spec((K, N), "int4", (64, 1)), spec("bfloat16", K, N)):
        assert not any(
            "a second product" in x and "reads the" in x for x in details(ours, X, INT4, gate)
        )


def test_a_measurement_can_choose_the_operands_that_are_read_as_codes():
    counts = [
        codes_read(by_transposed(Pinned("hopper", narrow=x)), *fp8_pair()) for x in ("", "a", "ab")
    ]
    assert counts == [[0], [1], [2]]


def test_codes_of_four_bits_reach_the_call_as_bytes():
    (call,) = (x for x in lowered_text(native, X, INT4).splitlines() if "@jax_gemm_hopper" in x)
    assert f"tensor<{K * N // 2}xui8>" in call and "xi4>" not in call


@pytest.mark.plugin
@needs_the_plugin
@pytest.mark.parametrize("dtype", ["int4", "float4_e2m1fn", "int8"])
@pytest.mark.parametrize("implementation", ["mma", "hopper"])
def test_stacked_weights_are_neither_widened_nor_copied(dtype, implementation):
    def layers(x, stacked):
        first = matmul_on(implementation)(x, jax.tree.map(lambda part: part[3], stacked))
        return jax.lax.scan(lambda x, w: (matmul_on(implementation)(x, w), None), first, stacked)[0]

    compiled = Compiled(layers, X, quantized_spec((8, K, K), dtype, (1, 128, 1)))
    assert compiled.in_place() == ["dynamic-slice"] * 2 + ["slice"] * 2
    assert compiled.hazards() == [] and compiled.temporary_bytes < K * K // 2


@pytest.mark.plugin
@needs_the_plugin
@pytest.mark.parametrize("shape", [(5, 33, 35), (5, 3, 6), (5, 11, 3)])
def test_layers_that_start_off_a_chunk_are_copied(shape):
    def layers(x, stacked):
        return jax.lax.scan(lambda _, w: (None, matmul_on("mma")(x, w)), None, stacked)[1]

    weights = quantized_spec(shape, "int4", (1, 0, 1))
    assert Compiled(layers, spec(jnp.bfloat16, 4, shape[1]), weights).hazards() == []
