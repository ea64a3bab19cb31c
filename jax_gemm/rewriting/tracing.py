"""Runs a Python function through its jaxpr, with the effects that it has on its objects.

`jit` takes and returns only pytrees. Here each traced value that the function returns or keeps,
in whatever object, is replaced by a placeholder (a "hole") as the trace ends. Each hole is then
replaced by the computed array.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from jax_gemm import _compat
from jax_gemm.rewriting import nnx
from jax_gemm.rewriting.object_graph import substituted
from jax_gemm.rewriting.scopes import Scopes

Evaluate = Callable[[Any], Sequence[jax.Array]]  # runs a closed jaxpr of no arguments


@dataclasses.dataclass(frozen=True, eq=False)
class _NotYetComputed:
    number: int
    call: object  # which call made this hole, since other threads' holes may lie in the same object


def call_through_jaxpr(fn: Callable[..., Any], args: Any, kwargs: Any, evaluate: Evaluate) -> Any:
    return _Call(fn, args, kwargs).run(evaluate)


class _Call:
    def __init__(self, fn: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._inputs: list[Any] = [fn, args, kwargs]
        self._outputs: list[Any] = []
        self._errors: list[BaseException] = []
        self._scopes = Scopes.of(fn)
        self._name = object()

    def _substitute(self, kind: type, replacement: Callable[[Any], Any]) -> None:
        substituted((self._inputs, self._outputs), kind, replacement, self._scopes)

    def _find(self, kind: type) -> list[Any]:
        found = []

        def noted(value: Any) -> Any:
            found.append(value)
            return value

        self._substitute(kind, noted)
        return found

    def _traced(self) -> Any:
        """The closed jaxpr of all that the function kept or returned, up to any error."""
        fn, args, kwargs = self._inputs
        loan, leak_checks = nnx.loan(self._find), contextlib.ExitStack()

        @functools.wraps(fn, updated=())  # so that JAX's errors name it
        def traced() -> list[jax.Array]:
            with loan:
                try:
                    self._outputs.append(fn(*args, **kwargs))
                except BaseException as error:
                    self._errors.append(error)
                    # The error's traceback holds tracers, which JAX would report as leaks.
                    leak_checks.enter_context(jax.check_tracer_leaks(False))
            return self._make_holes()

        with leak_checks:
            return jax.make_jaxpr(traced)()

    def _make_holes(self) -> list[jax.Array]:
        is_traced_here = _compat.tracer_test()
        tracers: list[jax.Array] = []

        def hole(value: Any) -> Any:
            if not is_traced_here(value):
                return value
            tracers.append(value)
            return _NotYetComputed(len(tracers) - 1, self._name)

        self._substitute(jax.core.Tracer, hole)
        return tracers

    def _fill_holes(self, arrays: Callable[[], Sequence[jax.Array]]) -> None:
        self._substitute(
            _NotYetComputed, lambda hole: arrays()[hole.number] if hole.call is self._name else hole
        )

    def run(self, evaluate: Evaluate) -> Any:
        closed = self._traced()
        try:
            if self._errors:
                raise self._errors.pop()
            arrays = evaluate(closed)
        except BaseException:
            # Values that the function stored in objects must outlive an error or an interrupt, so
            # the unedited jaxpr computes them, if there are any.
            self._outputs.clear()
            self._fill_holes(functools.cache(core.jaxpr_as_fun(closed)))
            raise
        self._fill_holes(lambda: arrays)
        return self._outputs[0]
