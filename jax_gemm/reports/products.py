"""What a report says of each product, and the folding of like products into one row."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jax_gemm.lowering.routes import Decision
from jax_gemm.lowering.transcript import Transcript
from jax_gemm.model.problem import BUFFERS
from jax_gemm.reports import costs
from jax_gemm.reports.advice import advice_for
from jax_gemm.reports.callers import Calls, Place, Source, places
from jax_gemm.routing.choice import Choice, Question
from jax_gemm.runtime.custom_call import scratch_sizes

_BUFFER_NAMES = ("the first operand", "the second operand", "the result")


@dataclasses.dataclass(frozen=True)
class _Routed:
    shapes: str
    implementation: str
    reason: str
    details: str  # what was fused, the tiling, and any copies; empty for XLA


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Product(_Routed):
    """Two are equal if their first four fields are. Times are in seconds for one call."""

    source: str = ""  # the user's "file:line"
    library_source: str = ""  # the line of an installed library that it led to
    calls: int = 1
    in_while_loop: bool = False  # `calls` takes each while loop to make one trip
    in_branch: bool = False  # `calls` takes the branches that hold it to be chosen
    seconds: float | None = None  # estimated
    xla_seconds: float | None = None
    copied_bytes: int = 0
    scratch_bytes: int = 0
    measured_seconds: Mapping[str, float] | None = None  # by implementation

    _callers: tuple[tuple[Source, Calls], ...] = dataclasses.field(default=(), repr=False)
    _question: Question | None = dataclasses.field(default=None, repr=False)

    @functools.cached_property
    def advice(self) -> str:
        """What could be changed, if it was left to XLA. Finding out asks the router many times."""
        return advice_for(self.reason, self._question) if self.implementation == "xla" else ""

    def __str__(self) -> str:
        details = f" ({self.details})" if self.details else ""
        return f"{self.shapes}\n   {self.implementation}{details}: {self.reason}"


class Lowered(NamedTuple):
    product: Product
    decision: Decision
    place: Place | None  # of the innermost equation that holds it
    is_repeat: bool  # that equation had been lowered before


def lowered_in(transcript: Transcript, caller: Source | None = None) -> Iterator[Lowered]:
    """`caller` is the line that called the whole program."""
    known = places(transcript.jaxprs)
    for decision, tags, repeat in transcript.entries:
        around = [known[tag] for tag in tags if tag in known]
        callers = functools.reduce(_inside, around, [(caller or Source(), Calls())])
        if tags[0] in known:  # an equation that JAX lowers several times shares out its calls
            count = transcript.lowerings[tags[0]]
            callers = [
                (x, y._replace(times=len(range(repeat, y.times, count)))) for x, y in callers
            ]
        product = _called_by(_product(decision), callers)
        yield Lowered(product, decision, around[-1] if around else None, repeat > 0)


def _inside(callers: list[tuple[Source, Calls]], place: Place) -> list[tuple[Source, Calls]]:
    return [
        (source.called_from(outer), calls.within(repeats))
        for outer, repeats in callers
        for source, calls in place.callers.items()
    ]


def _called_by(product: Product, callers: Sequence[tuple[Source, Calls]]) -> Product:
    source, calls = callers[0][0], functools.reduce(Calls.plus, (x for _, x in callers))
    return dataclasses.replace(
        product,
        source=source.user,
        library_source=source.library,
        calls=calls.times,
        in_while_loop=calls.in_while_loop,
        in_branch=calls.in_branch,
        _callers=tuple(callers),
    )


def _product(decision: Decision) -> Product:
    choice, details = decision.choice, []
    if (plan := choice.plan) is not None:
        copied = (_BUFFER_NAMES[min(position, 2)] for position in sorted(plan.repacks))
        details = [
            *_kind(decision),
            *_codes(choice),
            *_rows(choice),
            plan.summary,
            *(f"copies {buffer}" for buffer in copied),
        ]
    seconds, xla_seconds = costs.estimate(choice)
    return Product(
        *(decision.product, choice.name, choice.reason, "; ".join(details)),
        seconds=seconds,
        xla_seconds=xla_seconds,
        copied_bytes=costs.copied_bytes(choice),
        scratch_bytes=sum(scratch_sizes(plan.call)) if plan else 0,
        _question=choice.question,
    )


def _codes(choice: Choice) -> list[str]:
    narrows = (choice.problem and choice.problem.narrow(x) for x in BUFFERS[:2])
    return [f"reads {_BUFFER_NAMES[at]} as {x}" for at, x in enumerate(narrows) if x]


def _rows(choice: Choice) -> list[str]:
    if (problem := choice.problem) is None:
        return []
    gathered = (_BUFFER_NAMES[at] for at, x in enumerate(BUFFERS) if problem.gathers(x))
    return [
        *(f"gathers the rows of {name}" for name in gathered),
        *["stores rows through an index"] * problem.permutes,
    ]


def _kind(decision: Decision) -> list[str]:
    problem, epilogue = decision.choice.problem, decision.epilogue
    if epilogue is not None and (epilogue.work or epilogue.reducers):
        names = (
            *(step.operation for step in epilogue.work),
            *(f"row {x}" for x in epilogue.reducers),
        )
        steps = ", ".join(dict.fromkeys(names))
        gate = " a second product and" if epilogue.is_gated else ""
        return [f"fused with{gate} {steps}"]
    if problem is not None and problem.gram:
        return ["as gram"]
    if decision.choice.sorts_pairs:
        return ["as gather_matmul, with its pairs sorted"]
    return ["as gather_matmul"] if problem is not None and problem.indexing else []


def as_routed(product: Product) -> float | None:
    """The measured time of one call, on the implementation that it has."""
    return (product.measured_seconds or {}).get(product.implementation)


def folded(products: Iterable[Product]) -> tuple[Product, ...]:
    """One row for each line, shapes and route, the longest in time first."""
    groups: dict[Any, list[Product]] = {}
    for product in products:
        for caller in product._callers or [(Source(), Calls())]:
            key = (caller[0], product.shapes, product.implementation, product.details)
            groups.setdefault(key, []).append(_called_by(product, [caller]))
    rows = map(_row, groups.values())
    return tuple(sorted(rows, key=lambda x: -x.calls * (x.seconds or as_routed(x) or 0)))


def _row(members: Sequence[Product]) -> Product:
    """Like products may differ in neighbours or layout, so their times are averaged."""

    def mean(times: Sequence[float | None]) -> float | None:
        known = [(x, y.calls) for x, y in zip(times, members, strict=True) if x is not None]
        calls = sum(count for _, count in known)
        return sum(x * count for x, count in known) / calls if calls else None

    longest = max(members, key=lambda x: x.calls * (x.seconds or 0))
    timings = [x.measured_seconds or {} for x in members]
    means = {name: mean([x.get(name) for x in timings]) for name in longest.measured_seconds or {}}
    return dataclasses.replace(
        _called_by(longest, [x._callers[0] for x in members]),
        seconds=mean([x.seconds for x in members]),
        xla_seconds=mean([x.xla_seconds for x in members]),
        measured_seconds={name: x for name, x in means.items() if x is not None} or None,
    )
