"""Carries changes to Flax NNX objects out of a trace, inside which NNX lets only copies change."""

import sys
from typing import Any

import jax


class NnxObjects:
    """Those among some arguments. Flax is never imported: without it there are none."""

    def __init__(self, arguments: Any) -> None:
        self._arguments = arguments
        self._nnx: Any = sys.modules.get("flax.nnx")
        self._objects = []
        if self._nnx is not None:
            leaves = jax.tree.leaves(arguments, is_leaf=self._is_object)
            self._objects = list(filter(self._is_object, leaves))

    def _is_object(self, value: Any) -> bool:
        return isinstance(value, self._nnx.Pytree | self._nnx.Variable)

    def copied(self) -> Any:
        """The arguments, with a copy in place of each object."""
        if not self._objects:
            return self._arguments
        self._copies = self._nnx.clone(self._objects)
        self._before = {path: jax.tree.leaves(x) for path, x in self._variables()}
        copies = iter(self._copies)
        return jax.tree.map(
            lambda x: next(copies) if self._is_object(x) else x,
            self._arguments,
            is_leaf=self._is_object,
        )

    def _variables(self) -> list[tuple[Any, Any]]:
        return list(self._nnx.to_flat_state(self._nnx.state(self._copies)))

    def changes(self) -> list[Any]:
        """The variables of the copies that are new, or have new values."""
        if not self._objects:
            return []

        def ids(leaves: Any) -> list[int]:
            return list(map(id, leaves))

        self._changed = {
            path: variable
            for path, variable in self._variables()
            if ids(jax.tree.leaves(variable)) != ids(self._before.get(path, ()))
        }
        return list(self._changed.values())

    def update(self, changes: list[Any]) -> None:
        if changes:
            state = self._nnx.from_flat_state(list(zip(self._changed, changes, strict=True)))
            self._nnx.update(self._objects, state)
