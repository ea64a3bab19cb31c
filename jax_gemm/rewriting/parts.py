"""Recipes for arrays that hold one element for each block of a larger array."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.lowering.views import IDENTITIES
from jax_gemm.lowering.widened import over_blocks
from jax_gemm.rewriting.graph import Eqn
from jax_gemm.rewriting.patterns import aval_of

Shape = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """`function` of some other parts, or else a value that the program has."""

    shape: Shape
    dtype: Any
    function: Callable[..., jax.Array] | None = None
    inputs: tuple["Part", ...] = ()
    atom: Any = None
    only_reshapes: bool = False

    @classmethod
    def of(cls, atom: Any) -> Self:
        return cls(atom.aval.shape, atom.aval.dtype, atom=atom)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def atoms(self) -> list[Any]:
        found = [x for part in self.inputs for x in part.atoms()] if self.function else [self.atom]
        return list(dict.fromkeys(x for x in found if isinstance(x, core.Var)))

    def computed(self, given: dict[Any, jax.Array]) -> jax.Array:
        if self.function:
            return self.function(*(x.computed(given) for x in self.inputs))
        is_given = isinstance(self.atom, core.Var)
        return given[self.atom] if is_given else jnp.full(self.shape, self.atom.val, self.dtype)

    def then(self, function: Callable[..., Any], shape: Any = None, dtype: Any = None) -> "Part":
        shape, dtype = self.shape if shape is None else shape, dtype or self.dtype
        return Part(tuple(shape), jnp.dtype(dtype), function, (self,))

    def astype(self, dtype: Any) -> "Part":
        return self if dtype == self.dtype else self.then(lambda x: x.astype(dtype), dtype=dtype)

    def reshape(self, shape: Sequence[int], like: Any = None) -> "Part":
        """`like` is the type of an array of the new rank, whose sharding it takes."""
        source, shape = self.inputs[0] if self.only_reshapes else self, tuple(shape)
        if shape == source.shape:
            return source

        def reshaped(x: jax.Array) -> jax.Array:
            return lax.reshape(x, shape, out_sharding=_sharding(like, shape))

        return Part(shape, self.dtype, reshaped, (source,), only_reshapes=True)

    def transpose(self, order: Sequence[int]) -> "Part":
        shape, long = [self.shape[x] for x in order], [x for x in order if self.shape[x] > 1]
        if long == sorted(long):
            return self.reshape(shape)
        return self.then(lambda x: lax.transpose(x, order), shape)

    def placed(self, places: Sequence[int | None], rank: int) -> "Part":
        """With each axis at its place among `rank` axes. One that has none must have size 1."""
        sizes = dict(zip(places, self.shape, strict=True))
        order = sorted(range(len(places)), key=lambda x: places[x] or 0)
        return self.transpose(order).reshape([sizes.get(x, 1) for x in range(rank)])

    def repeated(self, shape: Shape) -> "Part":
        if shape == self.shape:
            return self
        return self.then(lambda x: jnp.broadcast_to(over_blocks(x, shape), shape), shape)


def is_current(mesh: Any) -> bool:
    current = jax.sharding.get_abstract_mesh()
    return bool(mesh.empty or current.empty or mesh == current)


def _resharded(like: Any, array: jax.Array) -> jax.Array:
    sharding = _sharding(like, array.shape)
    is_placed = sharding is None or sharding == jax.typeof(array).sharding
    return array if is_placed else jax.reshard(array, sharding)


def _sharding(like: Any, shape: Shape) -> Any:
    """The explicit sharding of `like`, along those axes of `shape` that it divides."""
    mesh = None if like is None else like.sharding.mesh
    # JAX does some steps, such as `jnp.repeat`, on Auto axes. Parts are made on the product's mesh.
    if mesh is None or not mesh.explicit_axes or not is_current(mesh):
        return None
    counts = map(int.__floordiv__, like.shape, like.sharding.shard_shape(like.shape))
    entries = zip(_compat.partitions(like), shape, counts, strict=True)
    spec = jax.P(*(None if size % count else entry for entry, size, count in entries))
    return like.sharding.update(spec=spec)


def combined(function: Callable[..., Any], parts: Sequence[Part], dtype: Any) -> Part:
    """An elementwise function of parts, whose blocks may differ. Any of them may be a scalar."""
    shape = tuple(math.lcm(*x) for x in zip(*(x.shape for x in parts if x.shape), strict=True))
    inputs = tuple(x.repeated(shape) if x.shape else x for x in parts)
    return Part(shape, jnp.dtype(dtype), function, inputs)


def reshaped_blocks(part: Part, before: Shape, after: Any) -> Part | None:
    """`part` once its array has the type `after`, or None if the blocks are then no boxes."""
    pairs = zip(part.shape, before, strict=True)
    factors = [x for count, size in pairs for x in ((count, True), (size // count, False))]
    runs = itertools.groupby((x for x in factors if x[0] > 1), key=lambda x: x[1])
    waiting = [(math.prod(size for size, _ in run), varies) for varies, run in runs][::-1]
    own, whole, counts = [], [], []
    for size in after.shape:
        taken = []
        while size > 1:
            length, varies = waiting.pop()
            if length % (step := min(length, size)) or size % step:
                return None
            waiting += [(length // step, varies)] if length > step else []
            taken.append((step, varies))
            size //= step
        taken = taken if not taken or taken[-1][1] else taken[:-1]  # without the block itself
        own += [step if varies else 1 for step, varies in taken]
        whole += [step for step, _ in taken]
        counts.append(math.prod(step for step, _ in taken))
    if own != whole:  # equal blocks take turns along an axis, so each needs its own element
        part = part.reshape(own).repeated(tuple(whole))
    return part.reshape(counts, after)


def _sliced(part: Part, before: Shape, starts: Shape, limits: Shape) -> Part | None:
    bounds = []
    for count, size, start, limit in zip(part.shape, before, starts, limits, strict=True):
        block = size // count
        first, last = start // block, -(-limit // block)
        if last - first > 1 and (start % block or limit % block):
            return None
        bounds.append((first, last))
    shape = [last - first for first, last in bounds]
    return part.then(lambda x: lax.slice(x, *zip(*bounds, strict=True)), shape)


def rearrangement(eqn: Eqn, var: Any) -> Callable[[Part], Part | None] | None:
    """What `eqn` does to a part of its operand, if it only moves or repeats elements."""
    name, params, after = eqn.primitive.name, eqn.params, aval_of(var)
    if len(eqn.invars) != 1 or not _compat.is_plain([aval_of(eqn.invars[0]), after]):
        return None
    before = aval_of(eqn.invars[0]).shape
    if name in IDENTITIES:
        return lambda part: part
    if name == "sharding_constraint":  # it may not divide a smaller array, which XLA will place
        constrain = functools.partial(eqn.primitive.bind, **params)
        return lambda part: part.then(constrain) if part.shape == before else part
    if name == "reshard":
        return lambda part: part.then(functools.partial(_resharded, after))
    if name == "transpose":
        return lambda part: part.transpose(params["permutation"])
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return lambda part: reshaped_blocks(part, before, after)
    if name == "broadcast_in_dim" and list(axes := params["broadcast_dimensions"]) == sorted(axes):
        return lambda part: part.reshape(
            [part.shape[axes.index(x)] if x in axes else 1 for x in range(after.ndim)], after
        )
    if name == "slice" and set(params["strides"] or ()) <= {1}:
        return lambda part: _sliced(part, before, params["start_indices"], params["limit_indices"])
    if name == "split":
        axis, start = int(params["axis"]), sum(params["sizes"][: eqn.outvars.index(var)])
        starts = tuple(int(start) * (x == axis) for x in range(after.ndim))
        limits = tuple(map(int.__add__, starts, after.shape))
        return lambda part: _sliced(part, before, starts, limits)
    return None
