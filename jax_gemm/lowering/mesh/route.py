"""Routes an operation whose arrays may be sharded."""

from collections.abc import Callable, Sequence
from typing import Any

from jax_gemm import _compat
from jax_gemm._compat import partitioner
from jax_gemm.lowering.mesh import auto, explicit
from jax_gemm.lowering.mesh.codes import Sharded, with_codes
from jax_gemm.lowering.mesh.shardwise import Shardwise
from jax_gemm.lowering.routes import Route
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.trial import natively_or_else, settled
from jax_gemm.lowering.views import view_of
from jax_gemm.routing.request import Request


def can_shard(site: Site, request: Request) -> bool:
    """Whether the arrays may be sharded, in a way that lets a kernel run on each shard."""
    avals = (*site.avals_in, *site.avals_out)
    if not (site.may_be_sharded or _compat.has_split(avals)) or request.name == "xla":
        return False
    if not (_compat.is_plain(avals) and all(aval.size for aval in avals)):
        return False
    # An export cannot hold the callback by which XLA would ask for the shards.
    can_be_asked = site.open_devices > 1 and not site.is_exported and partitioner.is_available()
    return len(site.platforms) == 1 and (can_be_asked or _compat.is_split_explicitly(avals))


def on_shards(site: Site, operands: Sequence[Any], shardwise: Shardwise) -> Route:
    """A route for trial: it must not be run unless each of its decisions is for a kernel."""
    is_explicit = _compat.is_split_explicitly((*site.avals_in, *site.avals_out))
    operands, avals = list(operands), list(site.avals_in)
    for place in (0, 1):
        view = view_of(operands[place], avals[place].shape, (), is_explicit)
        if view.source is not operands[place]:
            operands[place] = view.source
            shardwise, avals[place] = shardwise.of_source(place, avals[place], view)
    route = explicit.mapped if is_explicit else auto.partitioned
    site = site._replace(avals_in=tuple(avals))
    if coded := with_codes(Sharded(site, operands, shardwise, avals)):
        on_codes = settled(coded.on_given(route(*coded[:3])), coded.site)
        if on_codes.reads_codes or not shardwise.request.allows_xla:
            return on_codes
    return route(site, operands, shardwise)


def on_shards_or_else(
    site: Site, operands: Sequence[Any], shardwise: Shardwise, meaning: Callable[..., Any]
) -> Route:
    """If a shard would stay with XLA, XLA gets the whole of `meaning`, to shard as it likes."""
    first, second = on_shards(site, operands, shardwise), Route.of(meaning, site, operands)
    return natively_or_else(first, second, site, optional=False)
