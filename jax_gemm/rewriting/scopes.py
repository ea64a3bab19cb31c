"""Which classes, modules and globals a function may keep state in."""

import functools
import inspect
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

Namespace = dict[str, Any]

_INSTALLED = ("site-packages", "dist-packages", sysconfig.get_path("stdlib"))
# These hold the trace itself, so they stay closed even when they are run from a checkout.
_CLOSED = ("jax", "jaxlib", "jax_gemm")


class Scopes(NamedTuple):
    """The function's own module, and any that is not installed. Libraries are too large to walk."""

    own: Namespace | None

    @classmethod
    def of(cls, fn: Any) -> "Scopes":
        while isinstance(fn := inspect.unwrap(fn), functools.partial):
            fn = fn.func
        return cls(getattr(fn if inspect.isroutine(fn) else type(fn).__call__, "__globals__", None))

    def opens(self, namespace: Namespace) -> bool:
        package = str(namespace.get("__name__")).partition(".")[0]
        if file := namespace.get("__file__"):
            is_installed = any(folder in str(file) for folder in _INSTALLED)
        else:
            is_installed = package in sys.builtin_module_names
        return namespace is self.own or not (is_installed or package in _CLOSED)

    def opens_class(self, kind: type) -> bool:
        module = sys.modules.get(str(vars(kind).get("__module__", "builtins")))
        return type(module) is not types.ModuleType or self.opens(vars(module))


def names_in(code: types.CodeType) -> Iterator[str]:
    """The globals, attributes and parts of imports that it spells out."""
    yield from (part for name in code.co_names for part in name.split("."))
    for inner in filter(inspect.iscode, code.co_consts):
        yield from names_in(inner)


def importable(function: types.FunctionType, names: set[str]) -> tuple[Any, ...]:
    """The loaded modules in which an import inside the function, even a relative one, may start."""
    path = str(function.__globals__.get("__package__")).split(".")
    packages = (".".join(path[: end + 1]) for end in range(len(path)))
    return tuple(map(sys.modules.get, (*sorted(names), *packages)))
