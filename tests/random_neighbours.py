"""Seeded random programs that put a product among neighbours, in loops, on donated arguments.

The operands are cut from larger flat arrays, and the result may go back into one of those.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from random_programs import (
    Dice,
    Program,
    gemm,
    gram,
    indexed,
    layer,
    ragged,
    result_shape,
    taken_programs,
)

import jax_gemm


class LargeDice(Dice):
    """Sizes at which the default leaves XLA, and with more blocks than run at once."""

    def __init__(self, seed, dtype, longest):
        super().__init__(seed, dtype, longest)
        self.is_batch = longest == 64 or (longest > 64 and self.below(4) == 0)

    def side(self):
        if self.is_batch:
            return self.pick(3, 3, 4, 8)
        return min(self.longest, self.pick(16, 512, 1024, 1024, 1024, 4096))

    def batch(self):
        return (2**15,) if self.is_batch else ()


def matmul(dice, options):
    m, n, k, batch = dice.side(), dice.side(), dice.side(), dice.batch()
    ours = functools.partial(jax_gemm.matmul, **options)
    if dice.below(2):
        plain = functools.partial(jnp.matmul, precision=options["precision"])
        ours = jax_gemm.accelerate(plain, implementation=options["implementation"])
    return Program("matmul", ours, jnp.matmul, [(*batch, m, k), (*dice.pick(batch, ()), k, n)])


def accumulation(dice, options):
    m, n, k, batch = dice.side(), dice.side(), dice.side(), dice.batch()
    ours = functools.partial(jax_gemm.gemm, beta=2, **options)
    shapes = [(*batch, *sides) for sides in ((m, k), (k, n), (m, n))]
    return Program("accumulation", ours, lambda a, b, c: a @ b + 2 * c, shapes)


def _flipped_by_index(x):
    return x[np.arange(len(x))[::-1]]


# Each makes an operand of a shape from a piece of that size.
FEEDS = {
    "slice": lambda piece, shape: piece.reshape(shape),
    "cast": lambda piece, shape: piece.real.astype("int16").astype(piece.dtype).reshape(shape),
    "transpose": lambda piece, shape: piece.reshape(shape[::-1]).T,
    "gather": lambda piece, shape: _flipped_by_index(piece.reshape(shape)),
    "concatenate": lambda piece, shape: jnp.concatenate(
        [piece[len(piece) // 2 :], piece[: len(piece) // 2]]
    ).reshape(shape),
}
# Each gives what is stored of a result.
USES = {
    "as it is": lambda y: y,
    "reduction": lambda y: y.sum(-1).astype(y.dtype),  # partial sums in 16 bits would round
    "second use": lambda y: y - jnp.flip(y),
}


class Place(NamedTuple):
    """In step i of a loop, the elements of a flat array from `start + i * stride` on."""

    array: int
    start: int
    stride: int

    def read(self, arrays, i, size):
        flat, start = arrays[self.array], self.start + i * self.stride
        if isinstance(start, int):
            return flat[start : start + size]
        if self.start % size == self.stride % size == 0:  # as from a stack
            stack = flat[: len(flat) // size * size].reshape(-1, size)
            return stack[self.start // size + i * (self.stride // size)]
        return lax.dynamic_slice(flat, [start], [size])


class AmongNeighbours(NamedTuple):
    """The functions take and return flat arrays of `shapes`."""

    text: str
    ours: Callable
    plain: Callable
    without_product: Callable
    shapes: list[tuple[int, ...]]
    depth: int  # no sum is longer


def among_neighbours(dice, implementation):
    if dice.dtype == "bool":  # which has no sum of results
        return None
    options = {"implementation": implementation, "precision": dice.pick(None, "highest")}
    others = [gram, layer] * dice.is_inexact
    operation = dice.pick(*[matmul, accumulation] * 3, gemm, indexed, ragged, *others)
    text, ours, plain, shapes = core = operation(dice, options)
    if operation is layer:
        ours = jax_gemm.accelerate(plain, implementation=implementation)
    result = result_shape(core, dice.dtype)
    loop = dice.pick(*["none"] * 3, "fori_loop", "scan", "python")
    steps = 1 if loop == "none" else 2
    odd = dice.pick((), (1, 3))  # half of the programs have only whole steps

    def place(array, size):
        return Place(array, dice.pick(0, 0, size, *odd), dice.pick(0, size, size, *odd))

    # An array may serve several operands, and the result may be stored in any, or in one more.
    sizes = [*map(math.prod, shapes), math.prod(result)]
    places = [place(dice.pick(at, at, at, 0), size) for at, size in enumerate(sizes[:-1])]
    target = dice.pick(*places[:1] * 2, *(place(x, sizes[-1]) for x in (0, dice.below(len(sizes)))))
    feeds = [dice.pick(*["slice"] * 6, *FEEDS) for _ in shapes]
    use, is_returned = dice.pick(*["as it is"] * 3, *USES), dice.below(4) == 0
    lengths = [8] * len(sizes)
    for (array, start, stride), size in zip((*places, target), sizes, strict=True):
        lengths[array] = max(lengths[array], start + (steps - 1) * stride + size + 8)

    def around(product):
        def step(arrays, i):
            operands = (
                FEEDS[feed](place.read(arrays, i, size), shape)
                for feed, place, size, shape in zip(feeds, places, sizes, shapes, strict=False)
            )
            y = product(*operands)
            x, start, stride = target
            updated = lax.dynamic_update_slice(
                arrays[x], USES[use](y).ravel(), [start + i * stride]
            )
            return (*arrays[:x], updated, *arrays[x + 1 :]), y if is_returned else None

        def program(*arrays):
            if loop == "fori_loop":
                return lax.fori_loop(0, steps, lambda i, arrays: step(arrays, i)[0], arrays)
            if loop == "scan":
                return lax.scan(lambda x, _: _counted(step, *x), (arrays, 0), length=steps)[0][0]
            for i in range(steps):
                arrays, y = step(arrays, i)
            return arrays, y

        return program

    def zeros(*operands):
        return jnp.zeros(result, operands[0].dtype)

    return AmongNeighbours(
        f"{text} {shapes} from {feeds} at {places}, {use} to {target}, loop {loop}",
        *map(around, (ours, plain, zeros)),
        [(length,) for length in lengths],
        max(size for shape in shapes for size in shape[-2:]),
    )


def _counted(step, arrays, i):
    arrays, y = step(arrays, i)
    return (arrays, i + 1), y


def programs_among_neighbours(implementation, seed):
    longest = {"host": 32, "tiny": 64, "naive": 512}.get(implementation, 4096)
    return taken_programs(
        implementation,
        seed,
        lambda seeds, dtype: among_neighbours(LargeDice(seeds, dtype, longest), implementation),
        most_elements=2**23 + 16,
    )
