"""An operation is first decided, as a `Route`, and only then emitted."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from jax_gemm import _compat
from jax_gemm.lowering import transcript
from jax_gemm.lowering.gathered import Marked
from jax_gemm.lowering.narrow import Stored
from jax_gemm.lowering.site import Site
from jax_gemm.lowering.views import View
from jax_gemm.model.epilogue import Epilogue
from jax_gemm.model.region import Neighbours
from jax_gemm.routing.choice import Choice


class Decision(NamedTuple):
    product: str
    choice: Choice
    epilogue: Epilogue | None = None


class Route(NamedTuple):
    """`function` of the `inputs` gives the operation's results."""

    function: Callable[..., Any]
    inputs: Sequence[Any]  # MLIR values, or `Unemitted` ones
    avals: Sequence[Any]
    decision: Decision | None = None  # None if `function` holds products of its own, or none at all
    inner: tuple[Decision, ...] | None = None  # the decisions for `function`'s products, once made

    @property
    def decisions(self) -> tuple[Decision, ...]:
        return (self.decision,) if self.decision else self.inner or ()

    @property
    def reads_codes(self) -> bool:
        problems = (decision.choice.problem for decision in self.decisions)
        return any(problem and problem.has_narrow_operand for problem in problems)

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        site: Site,
        operands: Sequence[Any],
        decision: Decision | None = None,
    ) -> "Route":
        return cls(function, operands, site.avals_in, decision)

    def on_sources(self, views: Mapping[int, View]) -> "Route":
        """This route, reading each view's source in place of the operand at that position."""
        inputs, avals = [*self.inputs], [jax.core.ShapedArray(x.shape, x.dtype) for x in self.avals]
        for place, view in views.items():
            inputs[place] = view.source
            avals[place] = jax.core.ShapedArray(view.source_shape, view.source_dtype(avals[place]))
        return self._replace(inputs=inputs, avals=avals)

    def on_parts(self, place: int, stored: Stored | Marked, join: Callable[..., Any]) -> "Route":
        """This route, with `join` of an operand's parts in place of that operand."""
        count = len(self.inputs)

        def function(*arrays: jax.Array) -> Any:
            joined = join(arrays[place], *arrays[count:])
            return self.function(*arrays[:place], joined, *arrays[place + 1 : count])

        inputs, avals = (
            [*given[:place], parts[0], *given[place + 1 :], *parts[1:]]
            for given, parts in ((self.inputs, stored.parts), (self.avals, stored.avals))
        )
        return self._replace(function=function, inputs=inputs, avals=avals)


_recorded: contextvars.ContextVar[list[Decision] | None] = contextvars.ContextVar(
    "recorded", default=None
)


@contextlib.contextmanager
def dry_run() -> Iterator[list[Decision]]:
    """Collects the decision for each product lowered inside, and compiles no kernel."""
    decisions: list[Decision] = []
    token = _recorded.set(decisions)
    try:
        yield decisions
    finally:
        _recorded.reset(token)


def is_dry_run() -> bool:
    return _recorded.get() is not None


def emit(ctx: Any, route: Route, tag: Neighbours | None = None) -> Any:
    """`tag` is the equation's own `neighbours` parameter, by which a report finds it."""
    if route.decision and (decisions := _recorded.get()) is not None:
        decisions.append(route.decision)
    with transcript.emitting(route.decision, tag):
        return _compat.lower_function(route.function, ctx, route.inputs, route.avals)
