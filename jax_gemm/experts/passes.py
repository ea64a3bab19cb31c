"""An expert layer and its gradients, as gathers and ragged products for `accelerate` to join."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm import _compat
from jax_gemm.lowering.arithmetic import sum_type
from jax_gemm.lowering.fused import paired
from jax_gemm.lowering.indexed_rows import inverted, rows_at
from jax_gemm.model.problem import Pairing
from jax_gemm.ops.bilinear import ProductOptions
from jax_gemm.ops.quantized import plain
from jax_gemm.ops.ragged_primitive import ragged_product
from jax_gemm.rewriting.accelerate import accelerate
from jax_gemm.routing.request import checked_request

NAME = "expert_mlp"


class Settings(NamedTuple):
    activation: Callable[..., jax.Array]
    pairing: Pairing | None  # None with no gate
    precision: Any
    implementation: Any


class Arrays(NamedTuple):
    """All that has a gradient."""

    x: Any
    w_in: Any
    w_out: Any
    weights: Any
    b_in: Any = None
    b_out: Any = None
    captured: Any = ()  # what the activation closes over

    @property
    def dtype(self) -> np.dtype:
        return jnp.result_type(self.x.dtype, self.w_in.dtype, self.w_out.dtype)


class _Routes(NamedTuple):
    """The pairs of a token and an expert, which become rows once they are sorted by expert."""

    is_held: jax.Array  # for each pair
    experts: jax.Array  # likewise, but always in range
    row_of_pair: jax.Array
    pair_of_row: jax.Array
    starts: jax.Array

    @classmethod
    def of(cls, local: jax.Array, count: int) -> "_Routes":
        pairs = _compat.vary_together(local.ravel(), lax.iota("int32", local.size))
        keys, order = lax.sort(pairs, num_keys=1, is_stable=True)
        starts = (keys[None] < lax.iota("int32", count + 1)[:, None]).sum(1, dtype="int32")
        rows = inverted(order).reshape(local.shape)
        return cls(local < count, jnp.minimum(local, count - 1), rows, order, starts)

    def of_tokens(self, array: jax.Array) -> jax.Array:
        """Each row's part of an array that has one for each token."""
        return rows_at(array, lax.div(self.pair_of_row, np.int32(self.experts.shape[1])))

    def of_pairs(self, array: jax.Array) -> jax.Array:
        return rows_at(array.ravel(), self.pair_of_row)

    def held(self, array: jax.Array) -> jax.Array:
        """An array for each pair, with zeros where the expert is out of range."""
        return jnp.where(lax.expand_dims(self.is_held, range(2, array.ndim)), array, 0)


class _Pass:
    """The steps that the forward and the backward pass share."""

    def __init__(self, settings: Settings, routes: _Routes, arrays: Arrays) -> None:
        self.settings, self.routes, self.dtype = settings, routes, arrays.dtype
        self.wide = jnp.promote_types(sum_type(self.dtype), sum_type(arrays.weights.dtype))
        self._request = checked_request(NAME, settings.implementation)

    def product(self, a: jax.Array, b: jax.Array, is_derived: bool = False) -> jax.Array:
        options = ProductOptions(self.dtype, self.settings.precision, self._request)
        options = options.derived() if is_derived else options
        return ragged_product(options, a, b, self.routes.starts)

    def operands(self, x: Any, w_in: Any, w_out: Any) -> list[jax.Array]:
        matrices = plain(NAME, "w_in", w_in), plain(NAME, "w_out", w_out)
        return [y.astype(self.dtype) for y in (x, *matrices)]

    def parts(self, array: jax.Array) -> list[jax.Array]:
        return paired(array, self.settings.pairing) if self.settings.pairing else [array]

    def joined(self, parts: list[jax.Array]) -> jax.Array:
        if self.settings.pairing == "interleaved":
            return jnp.stack(parts, -1).reshape(parts[0].shape[0], -1)
        return jnp.concatenate(parts, -1)

    def hidden(self, parts: list[jax.Array], captured: Any) -> jax.Array:
        active = self.settings.activation(parts[0], *captured)
        return (active * parts[1] if parts[1:] else active).astype(self.dtype)


def _forward(settings: Settings, local: jax.Array, arrays: Arrays) -> tuple[jax.Array, Any]:
    routes = _Routes.of(local, arrays.w_in.shape[0])
    steps = _Pass(settings, routes, arrays)
    x, w_in, w_out = steps.operands(*arrays[:3])
    parts = steps.parts(steps.product(routes.of_tokens(x), w_in))
    if arrays.b_in is not None:
        biases, experts = steps.parts(arrays.b_in.astype(x.dtype)), routes.of_pairs(routes.experts)
        parts = [y + rows_at(bias, experts) for y, bias in zip(parts, biases, strict=True)]
    answers = steps.product(steps.hidden(parts, arrays.captured), w_out)
    answers = rows_at(answers, routes.row_of_pair).astype(steps.wide)
    if arrays.b_out is not None:
        answers += rows_at(arrays.b_out, routes.experts).astype(steps.wide)
    terms = routes.held(answers * arrays.weights[..., None].astype(steps.wide))
    return terms.sum(1).astype(x.dtype), (routes, parts)


def _backward(
    settings: Settings, routes: _Routes, parts: Any, arrays: Arrays, cotangent: jax.Array
) -> Arrays:
    """The weights' gradient comes from the hidden rows, so the answers need not be kept."""
    steps = _Pass(settings, routes, arrays)
    wide, product = steps.wide, functools.partial(steps.product, is_derived=True)
    (x, w_in, w_out), to_operands = jax.vjp(steps.operands, *arrays[:3])
    weights = routes.of_pairs(routes.held(arrays.weights))[:, None].astype(wide)
    rows = routes.of_tokens(cotangent)
    # Its uses are a sum and a concatenation, so an epilogue would only store more for XLA to read.
    unweighted = lax.optimization_barrier(product(rows, w_out.mT)).astype(wide)

    hidden, to_parts = jax.vjp(steps.hidden, parts, arrays.captured)
    of_parts, of_captured = to_parts((unweighted * weights).astype(x.dtype))
    of_sums = steps.joined(of_parts)
    of_weights = rows_at((unweighted * hidden.astype(wide)).sum(1), routes.row_of_pair)
    of_w_out = product((hidden.astype(wide) * weights).astype(x.dtype), rows)
    of_w_in = product(routes.of_tokens(x), of_sums)
    of_x = rows_at(product(of_sums, w_in.mT), routes.row_of_pair).sum(1, wide).astype(x.dtype)

    of_b_in = of_b_out = None
    if arrays.b_in is not None:
        of_b_in = product(jnp.ones_like(weights, x.dtype), of_sums)[:, 0].astype(arrays.b_in.dtype)
    if arrays.b_out is not None:
        of_b_out = product(weights.astype(x.dtype), rows)[:, 0].astype(arrays.b_out.dtype)
        biases = rows_at(arrays.b_out, routes.experts).astype(wide)
        of_weights += (biases * cotangent[:, None].astype(wide)).sum(2)
    of_weights = routes.held(of_weights).astype(arrays.weights.dtype)
    of_operands = to_operands([of_x, of_w_in, of_w_out])
    return Arrays._make((*of_operands, of_weights, of_b_in, of_b_out, of_captured))


def _accelerated(function: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    return accelerate(functools.partial(function, settings), implementation=settings.implementation)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def layer(settings: Settings, local: jax.Array, arrays: Arrays) -> jax.Array:
    """`local` is each expert's place among the matrices, or their number if it has none."""
    return _accelerated(lambda *given: _forward(*given)[0], settings)(local, arrays)


def _keeping(settings: Settings, local: jax.Array, arrays: Arrays) -> tuple[jax.Array, Any]:
    result, kept = _accelerated(_forward, settings)(local, arrays)
    return result, (*kept, arrays)


def _pulled_back(settings: Settings, kept: Any, cotangent: jax.Array) -> tuple[None, Arrays]:
    return None, _accelerated(_backward, settings)(*kept, cotangent)


layer.defvjp(_keeping, _pulled_back)
