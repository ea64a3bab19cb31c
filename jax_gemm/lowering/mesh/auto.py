"""Where XLA settles the shardings, it asks for the shards' function as it compiles.

Whether to let it ask must be decided before then, so that goes by a likely shard.
"""

import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm._compat import partitioner
from jax_gemm._compat.partitioner import Split
from jax_gemm.lowering import trial
from jax_gemm.lowering.mesh.explicit import mesh_axes
from jax_gemm.lowering.mesh.shardwise import Shardwise, Way
from jax_gemm.lowering.mesh.spread import Collectives, Spread, shard_shape
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.views import Unemitted
from jax_gemm.model.mesh_axes import Axes, MeshAxis, other_axes, parts, places_along
from jax_gemm.model.region import Fate
from jax_gemm.once import warn_once
from jax_gemm.routing import tuning_file, tunings
from jax_gemm.routing.choice import insisting_on
from jax_gemm.routing.request import RefusalError
from jax_gemm.runtime import fingerprint

# The whole of a shard's function. Its rule gets the MLIR operands, which a decision needs.
_shard_p = core.Primitive("shard_of_jax_gemm")
_shard_p.multiple_results = True
_shard_p.def_abstract_eval(lambda *_, avals, route: avals)
trial.register(_shard_p, lambda _, *operands, avals, route: route(operands))


def partitioned(site: Site, operands: Sequence[Any], shardwise: Shardwise) -> Route:
    """The route's decision is for the likely shard. If that is XLA, the route is not to be run."""
    if shardwise.is_like_a_dot:  # a shard must know where the padding of a sum starts
        summed = (x for x in shardwise.sizes(site).items() if x[0] not in shardwise.results)
        shardwise = shardwise._replace(
            counted=tuple(x for x, size in summed if x and size % site.open_devices)
        )
    spread = _likely_spread(site, shardwise)
    shard = _Shards(site, spread, Collectives(lambda _, x, __: x, lambda _, x: x))
    guessed = shard.route(shardwise.ways[0], [Unemitted(None, core.Var(x)) for x in shard.avals])
    decision = min(guessed.decisions, key=lambda x: x.choice.plan is not None)
    share = f"1/{site.open_devices} of it" if spread.division else "the whole"
    reason = f"{decision.choice.reason}; judged on {share}, since XLA shards it only later"
    decision = decision._replace(choice=decision.choice._replace(reason=reason))

    def whole(*arrays: jax.Array) -> list[jax.Array]:
        mesh, tried = jax.sharding.get_abstract_mesh(), tunings.being_tried()
        counters = shardwise.counters(site)
        markers = _markers(mesh)
        labels = [*shardwise.operands, *zip(shardwise.counted), *[(None,)] * len(markers)]
        labels += [shardwise.results] * len(site.avals_out)
        question = decision.choice.question
        tuned = tried, question and tuning_file.entries_of(question.device.name)
        known = (site, shardwise._replace(ways=()), mesh, tuned, fingerprint.of_installation())
        key = hashlib.sha256(repr(known).encode()).hexdigest()
        how = functools.partial(_answer, site, shardwise, mesh, tried)
        given = (*arrays, *counters, *markers)
        return partitioner.partitioned(given, site.avals_out, labels, key, how)

    return Route.of(whole, site, operands, decision)


def _likely_spread(site: Site, shardwise: Shardwise) -> Spread:
    whole = Spread.of(shardwise, site, [[()] * x.ndim for x in (*site.avals_in, *site.avals_out)])
    devices, sizes = site.open_devices, shardwise.sizes(site)
    for label in shardwise.likely or shardwise.results:
        size = sizes.get(label, 1)
        if size % devices == 0 or (shardwise.is_like_a_dot and size > devices**2):
            return whole._replace(division={label: (MeshAxis(1, devices),)})
    return whole


class _Shards:
    """The operation as one device has it."""

    def __init__(self, site: Site, spread: Spread, collectives: Collectives) -> None:
        self._spread, self._collectives = spread, collectives
        counters = jax.eval_shape(lambda: spread.shardwise.counters(site))

        def local(aval: Any, split: Sequence[Axes]) -> Any:
            return jax.core.ShapedArray(shard_shape(aval.shape, split), aval.dtype)

        self.avals = tuple(map(local, (*site.avals_in, *counters), spread.inputs))
        self.results = tuple(local(x, spread.output) for x in site.avals_out)
        origins = [
            x._replace(read_bytes=x.read_bytes * part.size // whole.size)
            for x, part, whole in zip(
                site.neighbours.origins, self.avals, site.avals_in, strict=False
            )
        ]
        neighbours = site.neighbours._replace(origins=(*origins, *origins[-1:] * len(counters)))
        if spread.summed:
            neighbours = neighbours._replace(fates=(Fate.STORED,) * len(self.results))
        self._site = Site(site.platforms, 1, self.avals, self.results, neighbours)

    def route(self, way: Way, operands: Sequence[Any]) -> Route:
        one = self._spread.on_one(way, self._collectives)
        with _compat.without_mesh():
            return trial.settled(Route.of(one, self._site, operands), self._site)

    def first_route(self, operands: Sequence[Any]) -> Route:
        *preferred, last = self._spread.shardwise.ways
        operands = operands[: len(self.avals)]
        for way in preferred:
            try:
                return self.route(way, operands)
            except (trial.DeclinedError, RefusalError):
                continue
        return self.route(last, operands)


def _open_axes(mesh: Any) -> dict[str, MeshAxis]:
    """Those that a `shard_map` over only some of the mesh's axes has left to XLA."""
    axes = mesh_axes(mesh) if mesh.manual_axes else {}
    return {name: x for name, x in axes.items() if name not in mesh.manual_axes and x.size > 1}


def _markers(mesh: Any) -> list[jax.Array]:
    """An array split along each open axis.

    Inside a `shard_map`, XLA numbers the devices in an order of its own, which these reveal.
    """
    return [
        jnp.zeros(axis.size, "int32", out_sharding=jax.P(name))
        if name in mesh.explicit_axes
        else lax.with_sharding_constraint(jnp.zeros(axis.size, "int32"), jax.P(name))
        for name, axis in _open_axes(mesh).items()
    ]


def _devices(mesh: Any, markers: Sequence[Split], count: int) -> np.ndarray:
    """The real numbers of the devices in XLA's order, with a row for each manual shard."""
    if not markers:
        return np.arange(count)[None]
    opened, numbers = tuple(_open_axes(mesh).values()), np.arange(mesh.size)
    places = (places_along(axes, count) for (axes,) in markers)
    within = sum(axis.stride * x for axis, x in zip(opened, places, strict=True))
    if len(np.unique(within)) != count:
        raise RuntimeError("jax_gemm cannot tell how XLA numbers the devices of this shard_map")
    return numbers[places_along(opened, mesh.size) == 0, None] + within


def _answer(
    site: Site, shardwise: Shardwise, mesh: Any, tried: Any, splits: Sequence[Split]
) -> partitioner.Answer:
    count, own, results = site.open_devices, len(site.avals_in), len(site.avals_out)
    markers = splits[own + len(shardwise.counted) : -results]
    spread = Spread.of(shardwise, site, (*splits[:own], *splits[-results:]))
    devices = _devices(mesh, markers, count)

    def groups(axes: Axes) -> np.ndarray:
        """The devices that differ only along these axes, in a row each."""
        order = np.argsort(places_along((*other_axes(axes, count), *axes), count))
        return devices[:, order].reshape(-1, parts(axes))

    collectives = Collectives(
        lambda axes, x, axis: partitioner.summed_over(groups(axes), x, axis),
        lambda move, x: partitioner.moved_among(groups(move.axes), x, move.source, move.target),
    )
    shards = _Shards(site, spread, collectives)

    def lower(lower_jaxpr: Callable[[Any], Any]) -> Any:
        def lowered() -> Any:
            shard = functools.partial(_shard_p.bind, avals=shards.results, route=shards.first_route)
            given = (*shards.avals, *[jax.core.ShapedArray((1,), "int32")] * len(markers))
            with _compat.without_mesh(), tunings.surveying(tried):
                return lower_jaxpr(_compat.traced_for_lowering(shard, given))

        try:
            return lowered()
        except Exception as error:  # the program can no longer be lowered in another way
            if not shardwise.request.allows_xla:
                raise
            warn_once(f"jax_gemm leaves a sharded product to XLA. {type(error).__name__}: {error}")
        with insisting_on("xla"):
            return lowered()

    return partitioner.Answer(count, [*spread.inputs, *markers, *[spread.output] * results], lower)
