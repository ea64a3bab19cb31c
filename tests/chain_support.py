"""Programs with chains of small products, each written once for `jax.numpy` and NumPy."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from support import integers, lowered_text, sparse, spec

from jax_gemm.lowering.routes import dry_run

BATCH = 1031  # a prime, so that the last block is never full


class Case(NamedTuple):
    function: Callable
    shapes: list[tuple]  # in which "B" stands for the batch
    products: list[int]  # in each of its chains
    dtype: str = "float32"

    def sized(self, batch):
        return [tuple(batch if x == "B" else x for x in shape) for shape in self.shapes]

    def specs(self, batch=2**20):
        return [spec(self.dtype, *shape) for shape in self.sized(batch)]

    def operands(self, batch=BATCH):
        """Whole numbers, so few and small in 16 bits that every step is exact."""
        make = sparse if jnp.dtype(self.dtype).itemsize == 2 else integers
        return [make(shape, self.dtype, seed) for seed, shape in enumerate(self.sized(batch))]


def squares(count, side):
    return [("B", side, side)] * count


def covariance(f, p, q):
    return f @ p @ f.mT + q


def traces(x):
    return x.trace(axis1=-2, axis2=-1)


def plaquettes(u, v, w, x):
    return 1 - traces(u @ v @ w.conj().mT @ x.conj().mT).real / 4


def action_and_forces(*links):
    return jax.value_and_grad(lambda *x: plaquettes(*x).sum(), range(4))(*links)


def innovation(f, p, q, h, r):
    p = covariance(f, p, q)
    return p, h @ p, covariance(h, p, r)


def in_a_loop(f, p, q):
    return lax.fori_loop(0, 2, lambda _, p: covariance(f, p, q), p)


def euler_step(a, p, step):
    f = jnp.eye(a.shape[-1], dtype=a.dtype) + step * a
    return f @ p @ f.mT


def around_a_total(a, b, c):
    x = a @ b @ c
    return (x - x.max()) @ a @ b


def with_loss(f, p, q):
    return jax.grad(lambda *x: jnp.square(covariance(*x)).sum() / 2, range(3))(f, p, q)


# NumPy can run these.
PLAIN = {
    "covariance": Case(covariance, squares(3, 6), [2]),
    "odd bytes": Case(covariance, squares(3, 3), [2], "float16"),
    "16-bit tensor cores": Case(covariance, squares(3, 16), [2], "bfloat16"),
    "float64 tensor cores": Case(covariance, squares(3, 24), [2], "float64"),
    "shared operands": Case(covariance, [(5, 5), ("B", 5, 5), (5, 5)], [2]),
    "partly shared": Case(covariance, [("B", 1, 2, 2), ("B", 3, 2, 2), (3, 2, 2)], [2]),
    "plaquettes": Case(plaquettes, squares(4, 3), [3], "complex128"),
    "several results": Case(innovation, [*squares(3, 4), ("B", 2, 4), (2, 2)], [4], "float64"),
    "a long trace": Case(lambda a, b: traces(a @ b), squares(2, 8), [1], "complex64"),
    "a narrower result": Case(
        lambda a, b: (a @ b @ a).astype("float32"), squares(2, 4), [2], "float64"
    ),
    "a wider result": Case(
        lambda a, b: (a @ b @ a).astype("complex128"), squares(2, 16), [2], "bfloat16"
    ),
    "a transposed result": Case(
        lambda a, b, c: (a.mT @ b @ c).mT * 2, [("B", 4, 3), ("B", 4, 5), ("B", 5, 7)], [2]
    ),
}
CASES = {
    **PLAIN,
    "vmap over one operand": Case(
        jax.vmap(covariance, (None, 0, None)), [(4, 4), ("B", 4, 4), (4, 4)], [2]
    ),
    "vmap over last axes": Case(jax.vmap(covariance, 2, 2), [(3, 3, "B")] * 3, [2], "complex64"),
    "nested vmaps": Case(
        jax.vmap(jax.vmap(covariance), (0, None, 0)),
        [(2, "B", 3, 3), ("B", 3, 3), (2, "B", 3, 3)],
        [2],
    ),
    "vectors": Case(
        jax.vmap(lambda a, x, y: jnp.outer(a @ x, y) * (x @ a.T @ y)),
        [("B", 5, 3), ("B", 3), ("B", 5)],
        [3],
    ),
    "activations": Case(
        lambda a, b, c: jnp.where(c > 0, jax.nn.relu(a @ b) @ c, -1), squares(3, 4), [2]
    ),
    "a computed operand": Case(euler_step, [*squares(2, 4), ("B", 1, 1)], [2]),
    "a total in between": Case(around_a_total, squares(3, 2), [2, 2]),
    "a loop": Case(in_a_loop, squares(3, 3), [2], "float64"),
    "a loop of two operands": Case(lambda f, p: in_a_loop(f, p, 1), squares(2, 5), [2]),
    "a gradient": Case(with_loss, squares(3, 3), [6], "float64"),
    "forces": Case(action_and_forces, squares(4, 3), [9], "complex64"),
}


def decisions_in(function, *operands):
    with dry_run() as decisions:
        lowered_text(function, *operands)
    return [x.choice for x in decisions]


def chains_in(function, *operands):
    """The choices that run a chain as one launch. Needs the `target` fixture, or a GPU."""
    return [x for x in decisions_in(function, *operands) if x.problem and x.problem.chain]


def lengths_of(choices):
    return [len(x.problem.chain.products) for x in choices]


def assert_equal_trees(actual, expected):
    """Sums over the whole batch are XLA's, and may be rounded."""
    for own, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        own, theirs = (np.asarray(x).astype(np.complex128) for x in (own, theirs))
        np.testing.assert_allclose(own, theirs, rtol=0 if own.ndim else 1e-5, strict=True)
