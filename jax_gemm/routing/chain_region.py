"""What a chain costs if its products run one by one, and what XLA could fuse around them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax_gemm.families.parts import estimates
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.pace import pace_of
from jax_gemm.model import chain_products
from jax_gemm.model.chain import Chain, Stage
from jax_gemm.model.device import Device
from jax_gemm.model.elements import STORED
from jax_gemm.model.problem import Problem
from jax_gemm.model.region import Fate, Neighbours, Origin, Region
from jax_gemm.routing import xla_region, xla_speed


class Apart(NamedTuple):
    products: list[tuple[Region, Problem]]  # each with its problem before any epilogue
    passes: list[Work]  # XLA's, for the stages that it could not fuse into a product
    forced: list[Work]  # the passes around the chain's one launch that XLA would do without


def taken_apart(chain: Chain, around: Neighbours, device: Device) -> Apart:
    sizes = {slot: chain.array_bytes(slot) for slot in range(len(chain.slots))}
    origins = {slot: Origin(size) for slot, size in sizes.items()}
    origins |= {x.slot: y for x, y in zip(chain.operands, around.origins, strict=True)}
    fates = {x.slot: y for x, y in zip(chain.results, around.fates, strict=True)}

    products = []
    # The slots that XLA would compute as it reads them, and those whose users it would take in.
    inlined = {slot for stage in chain.stages for slot in stage.sources}
    followed = {x.target for x in chain.stages if not x.factors}
    for stage in chain.products:
        (a, b), unfused = (
            (origins[x.slot] for x in stage.factors),
            chain_products.unfused(chain, stage),
        )
        fate = max(_fates_of(chain, stage, fates))
        region = Region(chain_products.fused(chain, stage), (a, b), fate)
        xla = xla_region.run_of(region, unfused, device)
        inlined |= {x.slot for x, y in zip(stage.factors, xla.fused_operands, strict=True) if y}
        followed |= {stage.target} if xla.fuses_users else set()
        products.append((region, unfused))

    def a_pass(slot: int, read_bytes: int, instructions: int = 0) -> Work:
        elements = sizes[slot] // STORED[chain.slots[slot].dtype].bytes
        return estimates.elementwise(elements, read_bytes + sizes[slot], instructions)

    passes = [
        a_pass(x.target, sum(map(sizes.__getitem__, set(x.sources))), x.formula.cost)
        for x in chain.stages
        if not x.factors and (x.formula.work or x.terms > 1)
    ]
    computed = [x for x in inlined if origins[x].is_computed]
    copied = [x for x in followed if fates.get(x, Fate.STORED) <= Fate.MAPPED]
    if chain.overwritten is None:  # XLA then copies each result over the operand that it replaces
        copied += (chain.results[x].slot for x, _ in chain.carried)
    forced = [
        *(a_pass(x, origins[x].read_bytes) for x in sorted(computed)),
        *(a_pass(x, sizes[x]) for x in sorted(copied)),
    ]
    return Apart(products, passes, forced)


def xla_seconds(chain: Chain, apart: Apart, of_products: Sequence[float], device: Device) -> float:
    """XLA's time for the whole chain, from its time for each product alone."""
    problems = [x for _, x in apart.products]
    pace = pace_of(device, problems[0].dtype)
    if not any(map(xla_speed.is_a_loop, problems)):
        return sum(of_products) + estimates.seconds(apart.passes, pace)
    # One of its loops takes in the steps around it, any outer product, and any product of vectors.
    sizes = map(chain.sizes, chain.products)
    unfused = sum(x for x, (m, n, k) in zip(of_products, sizes, strict=True) if k > 1 and m * n > 1)
    return max(unfused, estimates.seconds([estimates.elementwise(0, chain.moved_bytes)], pace))


def _fates_of(chain: Chain, maker: Stage, of_results: dict[int, Fate]) -> Iterator[Fate]:
    if maker.target in of_results:
        yield of_results[maker.target]
    for stage in chain.stages:
        if any(x.slot == maker.target for x in stage.factors):
            yield Fate.MULTIPLIED
        if maker.target in stage.sources:
            yield Fate.REDUCED if stage.terms > 1 else Fate.MAPPED
