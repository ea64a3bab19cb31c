"""`linear_cross_entropy`, against the plain formula in float64."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from meshes import each_kind, make_mesh
from support import each_implementation, gaussian, on_cpu, spec, temporary_bytes, widened
from xla_gpu import h100s, needs_the_plugin

from jax_gemm import linear_cross_entropy

EVERYTHING = {"soft_cap": 3.0, "z_loss": 0.01, "label_smoothing": 0.1, "ignored_label": 2}


def plain(
    x,
    w,
    labels,
    bias=0,
    transposed=False,
    soft_cap=None,
    z_loss=0,
    label_smoothing=0,
    ignored_label=None,
):
    logits = (
        jnp.matmul(
            x, w.T if transposed else w, preferred_element_type=jnp.result_type(x, "float32")
        )
        + bias
    )
    if soft_cap:
        logits = soft_cap * jnp.tanh(logits / soft_cap)
    normaliser = jax.nn.logsumexp(logits, -1)
    is_kept = labels != ignored_label if ignored_label is not None else True
    target = jnp.take_along_axis(logits, jnp.where(is_kept, labels, 0)[..., None], -1)[..., 0]
    if label_smoothing:
        target = (1 - label_smoothing) * target + label_smoothing * logits.mean(-1)
    return jnp.where(is_kept, normaliser - target + z_loss * normaliser**2, 0)


def operands_of(rows, depth, size, dtype="float32", transposed=False):
    w = (2 * gaussian((depth, size), seed=1) / depth**0.5).astype(jnp.dtype(dtype))
    labels = np.random.default_rng(0).integers(-size, size, rows)
    labels.flat[::3] = min(2, size - 1)
    return (
        gaussian((*rows, depth), dtype),
        w.T if transposed else w,
        gaussian((size,), dtype, 2),
        labels,
    )


def with_gradients(function, **options):
    def run(x, w, bias, labels):
        losses, pull_back = jax.vjp(
            lambda x, w, bias: function(x, w, labels, bias=bias, **options), x, w, bias
        )
        return losses, *pull_back(jnp.ones_like(losses) * (2 + labels % 3) / 16384)

    return run


def errors(actual, x, w, bias, labels, **options):
    """Of the losses and each gradient, in the RMS and relative to the exact one."""
    expected = on_cpu(with_gradients(plain, **options), *map(widened, (x, w, bias)), labels)
    return [
        np.linalg.norm(widened(own) - exact) / np.linalg.norm(exact)
        for own, exact in zip(actual, expected, strict=True)
    ]


def check(operands, bound=1e-6, ours=None, **options):
    actual = jax.jit(with_gradients(linear_cross_entropy, **options, **(ours or {})))(*operands)
    assert [x.dtype for x in actual[1:]] == [x.dtype for x in operands[:3]]
    assert actual[0].dtype == jnp.result_type(operands[0], "float32")
    assert max(errors(actual, *operands, **options)) < bound


@pytest.mark.parametrize(
    "options", [{}, *({x: y} for x, y in EVERYTHING.items()), EVERYTHING], ids=str
)
@pytest.mark.parametrize("transposed", [False, True])
def test_each_option(options, transposed):
    check(
        operands_of((3, 5), 12, 100, transposed=transposed),
        ours={"chunk_size": 32},
        transposed=transposed,
        **options,
    )


@pytest.mark.parametrize(("size", "chunk"), [(2, 1), (97, 10), (128, 1), (8960, 4300), (96, None)])
@pytest.mark.parametrize("rows", [(), (7,)])
def test_any_vocabulary_and_chunk(size, chunk, rows):
    check(operands_of(rows, 8, size, "float64"), 1e-13, ours={"chunk_size": chunk})


@each_implementation(("host", "mma", "hopper"))
@pytest.mark.parametrize(("dtype", "bound"), [("bfloat16", 2**-8), ("float16", 2**-10)])
def test_16_bits_round_only_the_cotangent_and_the_gradients(implementation, dtype, bound):
    operands, options = operands_of((200,), 64, 2000, dtype), {"soft_cap": 30.0}
    ours = {"chunk_size": 768, "implementation": implementation}
    actual = jax.jit(with_gradients(linear_cross_entropy, **options, **ours))(*operands)
    found = errors(actual, *operands, **options)
    assert found[0] < 1e-6
    # Its own rounding, which for so small a float16 is coarse, is not the function's fault.
    exact = on_cpu(with_gradients(plain, **options), *map(widened, operands[:3]), operands[3])
    best = errors([exact[0], *(x.astype(dtype) for x in exact[1:])], *operands, **options)
    assert all(own < bound + least for own, least in zip(found, best, strict=True))


def test_labels_out_of_range_act_as_in_optax():
    optax = pytest.importorskip("optax", exc_type=ImportError)
    x, w, _, _ = operands_of((6,), 4, 10)
    labels = np.array([-1, -10, -11, 10, 2**40, 3])
    expected = optax.softmax_cross_entropy_with_integer_labels(x @ w, labels.clip(-99, 99))
    assert np.isnan(expected).sum() == 3
    np.testing.assert_allclose(
        linear_cross_entropy(x, w, labels, chunk_size=4), expected, rtol=1e-5
    )


@pytest.mark.parametrize("ignored", [-1, -100, 255])
def test_the_ignored_label_is_checked_first(ignored):
    x, w, _, _ = operands_of((3,), 4, 10)
    labels = np.array([ignored, 9, ignored], "uint8" if ignored > 0 else "int8")
    losses, pull_back = jax.vjp(
        lambda x: linear_cross_entropy(x, w, labels, ignored_label=ignored), x
    )
    (gradient,) = pull_back(jnp.full(3, np.inf, "float32").at[1].set(1))
    assert (losses != 0).tolist() == gradient.any(-1).tolist() == [False, True, False]


def test_words_that_are_masked_out_even_a_whole_chunk_of_them():
    x, w, bias, _ = operands_of((5,), 4, 21)
    bias[:9] = -np.inf
    check((x, w, bias, np.arange(10, 15)), ours={"chunk_size": 4})


def test_under_vmap_and_a_second_derivative():
    x, w, _, labels = operands_of((2, 5), 4, 12, "float64")

    def curvature(function):
        gradient = jax.grad(lambda w, x, labels: function(x, w, labels).sum())
        squared = jax.grad(lambda *given: (gradient(*given) ** 2).sum())
        return jax.jit(jax.vmap(squared, (None, 0, 0)))(w, x, labels)

    ours = functools.partial(linear_cross_entropy, chunk_size=5)
    np.testing.assert_allclose(curvature(ours), curvature(plain), atol=1e-12)


def test_no_rows():
    losses, *gradients = with_gradients(linear_cross_entropy)(*operands_of((0,), 4, 6, "float16"))
    assert losses.shape == (0,) and not any(x.any() for x in gradients)


def test_only_a_chunk_of_logits_is_stored():
    rows, size = 512, 32768
    operands = (
        spec("float32", rows, 16),
        spec("float32", 16, size),
        spec("float32", size),
        spec("int32", rows),
    )
    ours = with_gradients(linear_cross_entropy, chunk_size=1024, **EVERYTHING)
    assert temporary_bytes(ours, *operands) < 4 * rows * size / 6


SPLITS = {
    "rows": (P("x"), P(), P()),
    "words": (P(), P(None, "x"), P("x")),
    "both": (P("x"), P(None, "y"), P("y")),
}
each_split = pytest.mark.parametrize("specs", SPLITS.values(), ids=SPLITS)


@each_kind
@each_split
def test_on_a_mesh(kind, specs):
    operands = operands_of((8,), 6, 48)
    with jax.set_mesh(make_mesh(kind)):
        sharded = map(jax.device_put, operands, (*specs, specs[0]))
        actual = jax.jit(with_gradients(linear_cross_entropy, chunk_size=20, **EVERYTHING))(
            *sharded
        )
    assert max(errors(actual, *operands, **EVERYTHING)) < 1e-6


def test_in_a_shard_map():
    operands, specs = operands_of((8,), 6, 48), (P("x"), P(), P(), P("x"))
    ours = with_gradients(linear_cross_entropy, chunk_size=20)
    with jax.set_mesh(make_mesh("auto")):
        actual = jax.shard_map(ours, in_specs=specs, out_specs=(P("x"), *specs[:3]))(*operands)
    assert max(errors(actual, *operands)) < 1e-6


@pytest.mark.plugin
@needs_the_plugin
@each_split
def test_a_large_vocabulary_is_never_gathered_or_stored(target, specs):
    mesh, rows, depth, size = make_mesh("auto", h100s(8)), 16384, 2048, 128256
    shapes = (
        spec("bfloat16", rows, depth),
        spec("bfloat16", depth, size),
        spec("bfloat16", size),
        spec("int32", rows),
    )
    operands = [
        x.update(sharding=jax.NamedSharding(mesh, y))
        for x, y in zip(shapes, (*specs, specs[0]), strict=True)
    ]
    with jax.set_mesh(mesh), jax.enable_x64(False):
        ours, theirs = (
            jax.jit(with_gradients(x)).lower(*operands).compile()
            for x in (linear_cross_entropy, plain)
        )
    assert "all-gather" not in ours.as_text()
    in_loops = ours.as_text().partition("\nENTRY")[0]
    assert not re.search(rf"\[\d+,{depth}\].* all-reduce", in_loops)  # the gradient of x
    assert (
        ours.memory_analysis().temp_size_in_bytes < theirs.memory_analysis().temp_size_in_bytes / 2
    )


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"x": np.ones((3, 4), "int32")}, TypeError, "x has the type int32"),
        (
            {"x": np.ones((3, 5), "float32")},
            ValueError,
            r"x has the shape \(3, 5\), but must have \(3, 4\)",
        ),
        ({"transposed": True}, ValueError, "x has the shape .* transposed=True"),
        ({"w": np.ones((4, 0), "float32")}, ValueError, "w has the shape"),
        ({"w": [[1.0]]}, TypeError, "w is a list"),
        ({"labels": np.ones(3)}, TypeError, "labels has the type float64"),
        ({"bias": np.ones(4)}, ValueError, r"bias has the shape \(4,\), but must have \(6,\)"),
        ({"soft_cap": 0}, ValueError, "soft_cap is 0"),
        ({"z_loss": jnp.ones(())}, TypeError, "z_loss is a"),
        ({"label_smoothing": 1.5}, ValueError, "label_smoothing is 1.5"),
        ({"ignored_label": 0.5}, TypeError, "ignored_label is a float"),
        ({"chunk_size": 0}, ValueError, "chunk_size is 0"),
        ({"implementation": "fast"}, ValueError, "unknown implementation"),
    ],
)
def test_bad_input(changes, error, words):
    x, w, _, labels = operands_of((3,), 4, 6)
    with pytest.raises(error, match=f"linear_cross_entropy: {words}"):
        linear_cross_entropy(**{"x": x, "w": w, "labels": labels, **changes})
