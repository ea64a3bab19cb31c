"""Which classes, modules and globals a function may keep state in."""

import functools
import gc
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

Namespace = dict[str, Any]

# JAX and this package hold the trace itself, so they stay closed even when run from a checkout.
_CLOSED = frozenset({"jax", "jaxlib", "jax_gemm", *sys.stdlib_module_names})


class Scopes(NamedTuple):
    """The function's own module, and any that is not installed. Libraries are too large to walk."""

    own: Namespace | None

    @classmethod
    def of(cls, fn: Any) -> "Scopes":
        while isinstance(fn := inspect.unwrap(fn), functools.partial):
            fn = fn.func
        return cls(getattr(fn if inspect.isroutine(fn) else type(fn).__call__, "__globals__", None))

    def opens(self, namespace: Namespace) -> bool:
        package, file = str(namespace.get("__name__")).partition(".")[0], namespace.get("__file__")
        is_installed = any(x in str(file) for x in ("site-packages", "dist-packages"))
        return namespace is self.own or not (is_installed or package in _CLOSED)

    def opens_class(self, kind: type) -> bool:
        module = sys.modules.get(str(vars(kind).get("__module__")))
        return type(module) is types.ModuleType and self.opens(vars(module))

    def named_by(self, function: types.FunctionType) -> Iterator[tuple[Namespace, list[str]]]:
        """Its globals, and each module that it reaches, with the names in them that it uses."""
        if not self.opens(function.__globals__):
            return
        names = sorted(set(_names(function.__code__)))
        reached = [function.__globals__]

        def add_modules(values: Any) -> None:
            for module in (vars(x) for x in values if type(x) is types.ModuleType):
                if all(module is not x for x in reached) and self.opens(module):
                    reached.append(module)

        add_modules(map(sys.modules.get, names))  # those that it imports itself
        add_modules(gc.get_referents(*function.__closure__ or ()))
        for namespace in reached:
            used = [name for name in names if name in namespace]
            add_modules(map(namespace.get, used))
            yield namespace, used


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in filter(inspect.iscode, code.co_consts):
        yield from _names(inner)
