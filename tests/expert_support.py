"""Expert layers as people write them, and a dense one to hold them to."""

import jax
import jax.numpy as jnp
import numpy as np
from accelerate_support import details
from jax import lax
from support import gaussian, widened

GATHERS, PERMUTES, GATED = "gathers the rows", "through an index", "a second product"


def count_in(word, function, *operands):
    return sum(word in each for each in details(function, *operands))


def gated(sums, pairing="halves", activation=jax.nn.silu):
    if pairing is None:
        return activation(sums)
    gate, up = jnp.split(sums, 2, -1) if pairing == "halves" else (sums[..., ::2], sums[..., 1::2])
    return activation(gate) * up


def dense_layer(x, w_in, w_out, weights, b_in=0, b_out=0, *, experts, **options):
    """Every expert on every token."""
    hidden = gated(jnp.einsum("...d,edf->...ef", x, w_in) + b_in, **options)
    answers = jnp.einsum("...ef,efo->...eo", hidden, w_out) + b_out
    is_chosen = np.asarray(experts)[..., None] == np.arange(len(w_in))
    return jnp.einsum(
        "...eo,...e->...o", answers, jnp.where(is_chosen, weights[..., None], 0).sum(-2)
    )


def layer_operands(dtype, tokens=37, chosen=3, count=5, width=16, hidden=8, gates=True):
    """x, w_in, w_out and the router's weights, and then the experts."""
    shapes = (count, width, hidden * (1 + gates)), (count, hidden, width)
    stacks = (gaussian(x, "float64", 1) * x[1] ** -0.5 for x in shapes)
    arrays = gaussian((tokens, width)), *stacks, gaussian((tokens, chosen), positive=True)
    experts = np.random.default_rng(0).integers(count, size=(tokens, chosen), dtype="int32")
    return [x.astype(jnp.dtype(dtype)) for x in arrays], experts


def with_cotangents(function):
    """The result, and then its pullback of a fixed cotangent to every operand."""

    def both(*operands):
        result, pull_back = jax.vjp(function, *operands)
        cotangent = np.sign(gaussian(result.shape, seed=9)).astype(result.dtype)
        return result, *pull_back(cotangent)

    return both


def assert_near(actual, expected, dtype):
    """Each array within a few roundings of its largest entries, which a misplaced row is not."""
    tolerance = {"float64": 1e-13, "float32": 1e-5, "float16": 4e-3, "bfloat16": 3e-2}[dtype]
    for own, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert own.shape == theirs.shape
        scale = np.abs(widened(theirs)).max(initial=0)
        np.testing.assert_allclose(widened(own), widened(theirs), rtol=0, atol=tolerance * scale)


def by_take(x, order, k):
    return jnp.take(x, order // k, axis=0)


def by_index(x, order, k):
    return x[order // k]


def by_repeating(x, order, k):
    return jnp.repeat(x, k, axis=0)[order]


def by_a_table(x, order, k):
    return jnp.take(x, jnp.repeat(jnp.arange(len(x)), k)[order], axis=0)


def by_einsum(rows, order, weights):
    answers = jnp.take(rows, jnp.argsort(order), axis=0).reshape(*weights.shape, -1)
    return jnp.einsum("tkd,tk->td", answers, weights)


def by_a_sum(rows, order, weights):
    inverse = jnp.zeros_like(order).at[order].set(jnp.arange(len(order)))
    return (rows[inverse.reshape(weights.shape)] * weights[..., None]).sum(1)


def by_scatter_add(rows, order, weights):
    zeros = jnp.zeros((len(weights), rows.shape[1]), rows.dtype)
    return zeros.at[order // weights.shape[1]].add(rows * weights.ravel()[order, None])


def by_segment_sum(rows, order, weights):
    """Nothing shows what this index holds."""
    tokens = lax.optimization_barrier(order // weights.shape[1])
    return jax.ops.segment_sum(weights.ravel()[order][:, None] * rows, tokens, len(weights))


def by_setting(rows, order, weights):
    answers = jnp.zeros_like(rows).at[order].set(rows, unique_indices=True)
    return (answers.reshape(*weights.shape, -1) * weights[..., None]).sum(1)


DISPATCHES = (by_take, by_index, by_repeating, by_a_table)
COMBINES = (by_einsum, by_a_sum, by_scatter_add, by_segment_sum, by_setting)


def plain_layer(
    x, w_in, w_out, weights, *, experts, dispatch=by_take, combine=by_einsum, **options
):
    order = jnp.argsort(jnp.ravel(experts))
    sizes = jnp.bincount(jnp.ravel(experts), length=len(w_in)).astype("int32")
    sums = lax.ragged_dot(dispatch(x, order, weights.shape[1]), w_in, sizes)
    return combine(lax.ragged_dot(gated(sums, **options), w_out, sizes), order, weights)
