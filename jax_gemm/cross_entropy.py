"""A language model's last layer and its loss, a chunk of the vocabulary at a time."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jax_gemm import _compat
from jax_gemm.lowering.arithmetic import sum_type
from jax_gemm.lowering.mesh.explicit import with_auto_axes
from jax_gemm.ops import operands
from jax_gemm.rewriting.accelerate import accelerate
from jax_gemm.routing.request import checked_request

State = TypeVar("State")

_NAME = "linear_cross_entropy"
_LOGITS_A_CHUNK = 2**28
_LEAST_CHUNK = 1024  # columns. With fewer, the gradient of x would be rewritten too often
_MOST_LANES = 64
_FLOAT16_HEADROOM = 2**8


class _Settings(NamedTuple):
    soft_cap: float | None
    z_loss: float
    label_smoothing: float
    transposed: bool
    chunk: int
    lanes: int
    precision: Any
    implementation: str | None


def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transposed: bool = False,
    soft_cap: float | None = None,
    z_loss: float = 0,
    label_smoothing: float = 0,
    ignored_label: int | None = None,
    chunk_size: int | None = None,
    precision: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """Each row's softmax cross-entropy of `x @ w + bias`, with only a chunk of the logits stored.

    It is float32, or float64 if an operand is. It has gradients in reverse mode only.

    Args:
        x, w, bias: `[..., D]`, `[D, V]` and `[V]`. If `transposed`, w is `[V, D]`, as if tied.
        labels: Integers, `[...]`. Negative ones count from the end, and any out of range give NaN.
        soft_cap: Each logit becomes `soft_cap * tanh(logit / soft_cap)`.
        z_loss: This times the square of the logits' `logsumexp` is added.
        label_smoothing: The share of the target that is spread evenly over the vocabulary.
        ignored_label: Rows with this label have a loss of 0, and no gradient.
        chunk_size: About how many columns are taken at a time. By default, 2^28 logits' worth.
        precision, implementation: As for `matmul`.

    Examples:
        >>> x, w = jnp.ones((2, 3), "float32"), jnp.zeros((3, 4), "float32")
        >>> jnp.exp(linear_cross_entropy(x, w, [1, -100], ignored_label=-100)).round().tolist()
        [4.0, 1.0]
    """
    checked_request(_NAME, implementation)
    _check_numbers(soft_cap, z_loss, label_smoothing, ignored_label, chunk_size)
    given = {"x": x, "w": w} | ({} if bias is None else {"bias": bias})
    arrays = {name: jnp.asarray(operands.as_array(_NAME, name, y)) for name, y in given.items()}
    labels = jnp.asarray(operands.as_integers(_NAME, "labels", labels))
    size = _checked_vocabulary(arrays, labels, transposed)

    chunk = chunk_size or max(_LEAST_CHUNK, _LOGITS_A_CHUNK // max(1, labels.size))
    settings = _Settings(
        *(soft_cap, z_loss, label_smoothing, transposed, chunk),
        math.gcd(size, _MOST_LANES),
        operands.settled_precision(precision),
        implementation,
    )
    return _of_arrays(settings, ignored_label, labels, *arrays.values())


def _check_numbers(
    soft_cap: Any, z_loss: Any, label_smoothing: Any, ignored_label: Any, chunk_size: Any
) -> None:
    def check(
        name: str, value: Any, kind: Any, is_right: Callable[[Any], bool], words: str
    ) -> None:
        if not isinstance(value, kind):
            raise TypeError(f"{_NAME}: {name} is a {type(value).__name__}, but must be {words}.")
        if value is not None and not is_right(value):
            raise ValueError(f"{_NAME}: {name} is {value}, but must be {words}.")

    real, whole = numbers.Real, numbers.Integral
    check(
        "soft_cap", soft_cap, real | None, lambda x: 0 < x < math.inf, "a positive number or None"
    )
    check("z_loss", z_loss, real, lambda x: 0 <= x < math.inf, "a number of at least 0")
    check("label_smoothing", label_smoothing, real, lambda x: 0 <= x <= 1, "a number from 0 to 1")
    check(
        "ignored_label",
        ignored_label,
        whole | None,
        lambda x: abs(x) < 2**31 - 1,
        "an int32 or None",
    )
    check("chunk_size", chunk_size, whole | None, lambda x: x > 0, "a positive integer or None")


def _checked_vocabulary(arrays: dict[str, jax.Array], labels: jax.Array, transposed: bool) -> int:
    for name, array in arrays.items():
        operands.check_floats(_NAME, name, array)
    w = arrays["w"]
    size = w.shape[not transposed] if w.ndim == 2 else 0
    if not size:
        raise ValueError(
            f"{_NAME}: w has the shape {w.shape}, but must be a matrix with some words."
        )
    wanted = {"x": (*labels.shape, w.shape[transposed]), "bias": (size,)}
    for name in wanted.keys() & arrays.keys():
        if arrays[name].shape != wanted[name]:
            raise ValueError(
                f"{_NAME}: {name} has the shape {arrays[name].shape}, but must have "
                f"{wanted[name]}, for labels of {labels.shape} and w of {w.shape} with "
                f"transposed={transposed}."
            )
    return size


@functools.partial(jax.jit, static_argnums=(0, 1))
def _of_arrays(settings: _Settings, ignored: int | None, labels: Any, *arrays: Any) -> jax.Array:
    dtype, size = jnp.result_type(*arrays[:2]), arrays[1].shape[not settings.transposed]
    wide = sum_type(dtype)

    def losses(labels: Any, x: Any, w: Any, *bias: Any) -> list[jax.Array]:
        labels = operands.as_int32(labels)
        is_kept = jnp.ones_like(labels, bool) if ignored is None else labels != ignored
        words = jnp.where(labels < 0, labels + size, labels)
        given = (words, is_kept, x.astype(dtype), w.astype(dtype), *(y.astype(wide) for y in bias))
        found = _losses(settings, *_compat.vary_together(*given))
        is_in_range = (words >= 0) & (words < size)
        return [jnp.where(is_kept, found + jnp.where(is_in_range, 0, jnp.nan).astype(wide), 0)]

    avals = [jax.typeof(x) for x in (labels, *arrays)]
    if not _compat.has_split(avals):
        return losses(labels, *arrays)[0]
    rows = avals[1].sharding.update(spec=jax.P(*_compat.partitions(avals[1])[:-1]))
    result = avals[0].update(dtype=wide, sharding=rows)
    return with_auto_axes(losses, avals, [result])(labels, *arrays)[0]


class _Chunk(NamedTuple):
    """The same stretch of each of several equal lanes of the vocabulary.

    So if the vocabulary is sharded, every device has its own share of each chunk.
    """

    lanes: int
    start: Any
    width: int

    def _in_lanes(self, array: jax.Array, axis: int) -> jax.Array:
        shape = array.shape
        return array.reshape(
            *shape[:axis], self.lanes, shape[axis] // self.lanes, *shape[axis + 1 :]
        )

    def of(self, whole: jax.Array, axis: int = 0) -> jax.Array:
        part = lax.dynamic_slice_in_dim(
            self._in_lanes(whole, axis), self.start, self.width, axis + 1
        )
        return lax.collapse(part, axis, axis + 2)

    def put(self, whole: jax.Array, part: jax.Array, axis: int = 0) -> jax.Array:
        lanes, part = self._in_lanes(whole, axis), self._in_lanes(part.astype(whole.dtype), axis)
        return lax.dynamic_update_slice_in_dim(lanes, part, self.start, axis + 1).reshape(
            whole.shape
        )

    def words(self, size: int, dtype: Any) -> jax.Array:
        firsts = jnp.arange(0, size, size // self.lanes, dtype) + jnp.asarray(self.start, dtype)
        return (firsts[:, None] + jnp.arange(self.width, dtype=dtype)).ravel()


def _over_chunks(
    settings: _Settings, size: int, step: Callable[[_Chunk, State], State], state: State
) -> State:
    lanes, length = settings.lanes, size // settings.lanes
    width = min(length, max(1, settings.chunk // lanes))
    if width < length and width >= _MOST_LANES:  # so that each row of logits is aligned
        width -= width % 8
    count, rest = divmod(length, width)
    step = accelerate(step, implementation=settings.implementation)
    state = lax.fori_loop(0, count, lambda at, x: step(_Chunk(lanes, at * width, width), x), state)
    return step(_Chunk(lanes, count * width, rest), state) if rest else state


def _product(settings: _Settings, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
    """`W` in the subscripts stands for the weights' axes."""
    subscripts = subscripts.replace("W", "vd" if settings.transposed else "dv")
    wide = sum_type(a.dtype)
    return jnp.einsum(subscripts, a, b, precision=settings.precision, preferred_element_type=wide)


def _logits(settings: _Settings, chunk: _Chunk, x: Any, w: Any, *bias: Any) -> jax.Array:
    logits = _product(settings, "...d,W->...v", x, chunk.of(w, not settings.transposed))
    logits = sum(map(chunk.of, bias), logits)
    cap = settings.soft_cap
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def _forward(settings: _Settings, words: Any, is_kept: Any, x: Any, w: Any, *bias: Any) -> Any:
    size, smoothing = w.shape[not settings.transposed], settings.label_smoothing

    def step(chunk: _Chunk, state: Any) -> Any:
        logits = _logits(settings, chunk, x, w, *bias)
        picked = jnp.where(chunk.words(size, words.dtype) == words[..., None], logits, 0).sum(-1)
        if smoothing:
            picked = (1 - smoothing) * picked + smoothing / size * logits.sum(-1)
        return jnp.logaddexp(state[0], jax.nn.logsumexp(logits, -1)), state[1] + picked

    zeros = jnp.zeros_like(words, sum_type(x.dtype))
    normaliser, target = _over_chunks(settings, size, step, (zeros - jnp.inf, zeros))
    losses = normaliser - target + (settings.z_loss * normaliser**2 if settings.z_loss else 0)
    return losses, (normaliser, words, is_kept, x, w, bias)


def _backward(settings: _Settings, kept: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    normaliser, words, is_kept, x, w, bias = kept
    axis, smoothing, cap = int(not settings.transposed), settings.label_smoothing, settings.soft_cap
    size, unit = w.shape[axis], jnp.asarray(1)
    if x.dtype == jnp.float16:  # in which a mean's share of a small probability would be zero
        largest = lax.stop_gradient(abs(cotangent).max(initial=0))
        unit = jnp.where((largest > 0) & jnp.isfinite(largest), largest / _FLOAT16_HEADROOM, 1)
    weights = (cotangent / unit)[..., None]
    of_softmax = weights * (1 + 2 * settings.z_loss * normaliser[..., None])
    of_any = weights * (smoothing / size) if smoothing else 0
    of_label = weights * (1 - smoothing + smoothing / size)
    if size <= 2**24:  # an epilogue that stores its results compares only floats
        words = words.astype("float32")

    def step(chunk: _Chunk, state: Any) -> Any:
        of_x, of_w, *of_bias = state
        is_label = chunk.words(size, words.dtype) == words[..., None]  # in time for the epilogue
        logits = _logits(settings, chunk, x, w, *bias)
        of_logits = of_softmax * jnp.exp(logits - normaliser[..., None])
        of_logits -= jnp.where(is_label, of_label, of_any)
        if cap is not None:
            of_logits *= 1 - (logits / cap) ** 2
        of_logits = jnp.where(is_kept[..., None], of_logits, 0).astype(x.dtype)
        sums = (of_logits.sum(range(words.ndim), logits.dtype) for _ in of_bias)
        return (
            of_x + _product(settings, "...v,W->...d", of_logits, chunk.of(w, axis)),
            chunk.put(of_w, unit * _product(settings, "...v,...d->W", of_logits, x), axis),
            *(chunk.put(whole, unit * part) for whole, part in zip(of_bias, sums, strict=True)),
        )

    zeros = jnp.zeros_like(x, normaliser.dtype), *map(jnp.zeros_like, (w, *bias))
    of_x, *others = _over_chunks(settings, size, step, zeros)
    return None, None, (unit * of_x).astype(x.dtype), *others


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _losses(settings: _Settings, *arrays: Any) -> jax.Array:
    return _forward(settings, *arrays)[0]


_losses.defvjp(_forward, _backward)
