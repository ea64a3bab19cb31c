"""Finds the stored winner for a region, and lets `tune` try others in its place."""

import contextlib
import contextvars
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax_gemm.model.chain import Chain, Stage
from jax_gemm.model.device import Device
from jax_gemm.model.epilogue import FOLDED_BY_XLA, Epilogue
from jax_gemm.model.narrow_forms import narrow_sides
from jax_gemm.model.region import Fate, Region
from jax_gemm.model.sorted_pairs import is_sorted
from jax_gemm.routing import tuning_file
from jax_gemm.routing.candidates import Candidate
from jax_gemm.routing.tuning_file import Tuning, as_stored

# This entry leaves any epilogue or recognised pattern to XLA. The plain product that remains has an
# entry of its own.
DECLINED = Tuning("xla", False, None)


class Met(NamedTuple):
    device: Device
    listed: list[tuple[Tuning, Candidate]]
    current: Tuning  # the stored winner, or else the choice of the estimates


class Survey(NamedTuple):
    """While `tune` runs: what is to be tried, and the candidates of each region that is met."""

    tried: Mapping[str, Tuning]
    met: dict[str, Met]


_survey: contextvars.ContextVar[Survey | None] = contextvars.ContextVar("survey", default=None)


@contextlib.contextmanager
def surveying(tried: Mapping[str, Tuning]) -> Iterator[Survey]:
    token = _survey.set(survey := Survey(tried, {}))
    try:
        yield survey
    finally:
        _survey.reset(token)


def being_tried() -> Mapping[str, Tuning]:
    return survey.tried if (survey := _survey.get()) else {}


def key_of(region: Region) -> str:
    """The region's key in the tuning file.

    Users' files hold these keys, so add a word only for regions that no release could have had.
    """
    problem, scaling = region.problem, region.problem.scaling
    words = [f"{problem.a.dtype} {problem.b.dtype} {problem.out_dtype}"]
    roles = (problem.batch, [problem.m], [problem.n], problem.k)
    for role, axes in zip("bmnk", roles, strict=True):
        words += (f"{role}={size}:{a},{b},{c}" for size, a, b, c in axes)
    flags: dict[str, object] = {
        "highest": problem.highest,
        "converted": problem.converted,
        "invariant": problem.batch_invariant,
        "gram": problem.gram,
        "ragged": problem.grouping,
        "scaled": scaling,
        "addend": scaling and scaling.has_addend,
        "maybe-zero": scaling and scaling.alpha_may_be_zero,
        "foldable": scaling and scaling.xla_can_fold,
        f"pairs={problem.pairs}": problem.indexing,
        "summed": problem.sums_pairs,
        f"passes={region.passes}": region.passes > 1,
        "recognised": region.is_recognised and (problem.gram or problem.sums_pairs),
    }
    for name, side, origin in zip("ab", (problem.a, problem.b), region.origins, strict=True):
        flags |= {
            f"conjugated-{name}": side.conjugated,
            f"indexed-{name}": side.is_indexed,
            f"computed-{name}": origin.is_computed,
            f"wide-{name}": side.ranges_widely,
            f"{name}-from={origin.narrow_dtype}": origin.narrow_dtype not in (None, side.dtype),
        }
    for name, narrow, origin in zip("ab", region.narrows, region.origins, strict=True):
        if narrow and narrow.dtype != origin.narrow_dtype:
            flags[f"{name}-codes={narrow.dtype}:{narrow.group}"] = True
    if gather := region.gather:
        flags[f"gathered-{gather.buffer}{'-scaled' * gather.is_scaled}"] = True
    flags |= {"permuted": problem.permutes, f"paired={problem.pairing}": problem.pairing}
    flags[f"then={region.fate.name.lower()}"] = region.fate <= Fate.MAPPED and not problem.grouping
    words += (word for word, is_set in flags.items() if is_set)
    words += _chain_words(problem.chain) if problem.chain else ()
    return " ".join([*words, *(_epilogue_words(problem.epilogue) if problem.epilogue else ())])


def _epilogue_words(epilogue: Epilogue) -> list[str]:
    """The key's words for an epilogue: only what sets its speed, so equivalent code matches too."""
    operations = {step.operation for step in epilogue.work} - FOLDED_BY_XLA
    lists = {
        "epilogue": sorted(operations) or ["simple"],
        "reads": sorted(x.dtype for x in epilogue.operands if x.is_whole),
        "stores": [] if epilogue.reducers else sorted(epilogue.result_dtypes[1:]),
        "reduces": sorted(epilogue.reducers),
    }
    words = [f"{name}={','.join(items)}" for name, items in lists.items() if items]
    return words + ["gated"] * epilogue.is_gated


def _chain_words(chain: Chain) -> list[str]:
    def sizes(stage: Stage) -> Sequence[int]:
        return (
            chain.sizes(stage)
            if stage.factors
            else (chain.slots[stage.target].elements, stage.terms)
        )

    lists = {
        "chain": ("x".join(map(str, sizes(x))) for x in chain.stages),
        "from": sorted(chain.array_bytes(x.slot) for x in chain.operands),
        "into": sorted(chain.array_bytes(x.slot) for x in chain.results),
    }
    words = [f"{name}={','.join(map(str, items))}" for name, items in lists.items()]
    return words + ["carried"] * bool(chain.carried)


def exist(device: Device) -> bool:
    return _survey.get() is not None or bool(tuning_file.entries_of(device.name))


def _tuning_of(candidate: Candidate, region: Region) -> Tuning:
    is_fused = bool(candidate.problem.chain if region.problem.chain else candidate.problem.epilogue)
    is_declined = (region.problem.epilogue or region.problem.chain) and not is_fused
    sorts = is_sorted(candidate.problem, region.problem)
    own = Tuning(
        candidate.name, is_fused, None, sorted=sorts, narrow=narrow_sides(candidate.problem)
    )
    return DECLINED if is_declined else own._replace(gathers=bool(candidate.problem.gather))


def obeyed(
    region: Region, device: Device, among: str | None, listed: Sequence[Candidate], usual: Candidate
) -> tuple[Candidate, Tuning | None]:
    """The candidate that won when it was timed, and its entry, or else `usual` and None.

    `among` is the request that narrowed `listed`: "native" or a family's name. A kernel that won
    under a wider request counts too.
    """
    survey, stored = _survey.get(), tuning_file.entries_of(device.name)
    if not (survey or stored):
        return usual, None
    plain = key_of(region)
    key, *wider = [f"{plain} among={x}" for x in (among, "native") if among] + [plain]
    entries = [survey and survey.tried.get(key), stored.get(key)]
    entries += (x for x in map(stored.get, wider) if x and x.way != DECLINED.way)
    ways = [(_tuning_of(x, region), x) for x in listed]
    found = ((x, entry) for entry in entries for own, x in ways if entry and entry.way == own.way)
    winner, entry = next(found, (usual, None))
    if survey:
        survey.met[key] = Met(device, ways, entry or _tuning_of(usual, region))
    return winner, entry


def configuration(entry: Tuning, legal: Sequence[Any]) -> Any:
    """The entry's configuration if it is still `legal`, and otherwise the first legal one."""
    if entry.configuration is None:
        return legal[0]
    wanted = as_stored(entry.configuration)
    return next((x for x in legal if as_stored(x) == wanted), legal[0])
