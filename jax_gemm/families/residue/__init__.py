"""float64, complex128 and wide integers on the int8 tensor cores. See docs/residues.md."""

from collections.abc import Iterable, Iterator

from jax_gemm.families.family import Family
from jax_gemm.families.parts import estimates, partial_sums
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.staging import epilogue_refusal, with_one_summed_axis
from jax_gemm.families.residue import costs, guard, ieee, passes, product
from jax_gemm.families.residue.panels import panels_of
from jax_gemm.families.residue.planes import Planes
from jax_gemm.model.device import Device, gpu_refusal
from jax_gemm.model.elements import BYTE_TYPES, is_exact
from jax_gemm.model.plan import Launch, Passes, Plan
from jax_gemm.model.problem import Feature, Problem

_MAX_EXTENT = 2**29


def _panels(problem: Problem, device: Device) -> list[Planes]:
    return panels_of(with_one_summed_axis(problem)[0], device)


def refusal(problem: Problem, device: Device) -> str | None:
    if cause := gpu_refusal(device):
        return cause
    is_wide_integer = is_exact(problem.dtype) and problem.dtype not in BYTE_TYPES
    if not is_wide_integer and problem.dtype not in ("float64", "complex128"):
        return f"it takes float64, complex128 and integers of 16 bits or more, not {problem.dtype}"
    if problem.epilogue and (cause := epilogue_refusal(*with_one_summed_axis(problem))):
        return cause
    planes = _panels(problem, device)[0]
    tiles = max(planes.count * passes.rebuilt_tiles(planes), passes.cut_tiles(planes))
    if max(problem.m.size, problem.n.size, problem.k_size, tiles) > _MAX_EXTENT:
        return f"M, N, K and the number of tiles must each be at most {_MAX_EXTENT}"
    return None


def _with_the_rest(problem: Problem, device: Device, of_panels: Iterable[Work]) -> list[Work]:
    (staged, repacks), planes = with_one_summed_axis(problem), _panels(problem, device)[0]
    first, *others = of_panels
    return [
        *estimates.copies(staged, repacks),
        first._replace(temporary_bytes=sum(planes.scratch_bytes)),
        *others,
        *estimates.partial_sums(staged, planes.whole.chunks),
        *estimates.epilogue(problem),
    ]


def work(problem: Problem, device: Device) -> list[Work]:
    ranges_widely = problem.a.ranges_widely or problem.b.ranges_widely
    if ranges_widely and not is_exact(problem.dtype):
        return refused_work(problem, device)
    tiles = first_configuration(problem, device)
    each = (costs.of_accepted_data(planes, device, tiles) for planes in _panels(problem, device))
    return _with_the_rest(problem, device, (x for launches in each for x in launches))


def refused_work(problem: Problem, device: Device) -> list[Work]:
    if is_exact(problem.dtype):
        return []
    each = (costs.of_refused_data(planes, device) for planes in _panels(problem, device))
    return _with_the_rest(problem, device, (x for launches in each for x in launches))


def configurations(problem: Problem, device: Device) -> list[product.Tiles]:
    return product.ranked(_panels(problem, device)[0], device)


def first_configuration(problem: Problem, device: Device) -> product.Tiles:
    return product.fastest(_panels(problem, device)[0], device)


def _launches(
    planes: Planes, verdicts: guard.Verdicts | None, device: Device, tiles: product.Tiles
) -> Iterator[Launch]:
    if verdicts:
        yield passes.survey(planes, device)
        yield guard.judging(planes, verdicts, device)
    if not planes.reads_once:
        yield passes.cut(planes, verdicts, device, is_plain=False)
    yield product.launch(planes, verdicts, device, tiles)
    yield passes.rebuild(planes, verdicts, device)
    if verdicts:
        if ieee.copied_sides(planes):
            yield passes.cut(planes, verdicts, device, is_plain=True)
        yield ieee.launch(planes, verdicts)


def plan(problem: Problem, device: Device, tiles: product.Tiles) -> Plan:
    (staged, repacks), panels = with_one_summed_axis(problem), _panels(problem, device)
    first, launches, verdict_bytes = panels[0], list[Launch](), []
    for planes in panels:
        verdicts = costs.verdicts(planes, device, tiles)
        launches += _launches(planes, verdicts, device, tiles)
        verdict_bytes += [verdicts.scratch_bytes] if verdicts else []
    call = Passes(tuple(launches), (*first.scratch_bytes, *sorted(verdict_bytes)[-1:]))
    chunks = first.whole.chunks
    summary = [
        f"{first.count * first.mean_terms:.0f} products of bytes",
        str(product.tiling_of(first.of_bytes, device, tiles)),
        *[f"each sum in {chunks} parts"] * (chunks > 1),
        *["operands read once"] * first.reads_once,
        *[f"{len(panels)} panels"] * (len(panels) > 1),
    ]
    call = partial_sums.of_chunks(call, staged, device, chunks)
    return Plan(call, ", ".join(summary), repacks, hermitian=True)


FAMILY = Family(
    "residue",
    {Feature.SCALING, Feature.GRAM, Feature.EPILOGUE, Feature.REAL_OPERAND},
    refusal,
    plan,
    configurations,
    work,
    first_configuration=first_configuration,
    refused_work=refused_work,
)
