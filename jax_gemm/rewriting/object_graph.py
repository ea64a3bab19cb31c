"""Replaces values wherever Python objects hold them, in place, whether or not those are pytrees."""

import collections
import contextlib
import functools
import gc
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend import core

from jax_gemm.rewriting.scopes import Scopes, importable, names_in

Slot = tuple[Any, Callable[[Any], object]]  # a value, and how to put another in its place

_LONG = 256
_CONTAINERS: tuple[Any, ...] = (dict, list, collections.deque)
# These types offer no slots to replace, but may refer to a container that does.
_VIEWS: Any = (
    *(types.MappingProxyType, types.BuiltinMethodType, threading.local, set, frozenset),
    *(type({}.values()), type({}.items()), classmethod, staticmethod, property),
)
_NOT_ENTERED = (
    *(type, types.ModuleType, jax.Array),
    *(jax.core.Trace, jax.core.Tracer, core.Jaxpr, core.ClosedJaxpr),
)


def substituted(root: Any, wanted: type, replacement: Callable[[Any], Any], scopes: Scopes) -> Any:
    """`root`, with each reachable `x` of the class `wanted` replaced by `replacement(x)`.

    Where `scopes` opens them, a function reaches the globals that it names, and a class its
    methods. Other attributes of a class or module are reached once some function names them.
    """
    seen: dict[int, tuple[Any, Any]] = {}  # keeps the old value alive, so its id is not reused
    waiting: list[Any] = []
    named = _Named(scopes)

    def visit(old: Any) -> Any:
        if not gc.is_tracked(old):  # it is a number, a string or the like, or holds only such
            return old
        if id(old) not in seen:
            seen[id(old)] = old, old
            seen[id(old)] = old, (replacement if issubclass(type(old), wanted) else entered)(old)
        return seen[id(old)][1]

    def entered(old: Any) -> Any:
        kind = type(old)  # a proxy may pretend to another class
        if issubclass(kind, (type, types.ModuleType)) and named.opens(old):
            waiting.append(old)
        if issubclass(kind, _NOT_ENTERED):
            return old
        if (
            kind in (tuple, *_CONTAINERS)
            and len(old) > _LONG
            and not _may_reach(old, wanted, visit)
        ):
            return old
        visit(kind)
        if issubclass(kind, tuple) and _differ(items := list(map(visit, old)), old):
            return tuple.__new__(kind, items)
        if kind is types.MethodType:
            parts = old.__func__, old.__self__
            return types.MethodType(*new) if (new := visit(parts)) is not parts else old
        if _is_opaque(kind):  # it has no slots, so it can be entered only as a pytree
            leaves, tree = jax.tree.flatten(old, is_leaf=lambda x: x is not old)
            if _differ(items := list(map(visit, leaves)), leaves):
                return jax.tree.unflatten(tree, items)
        waiting.append(old)
        return old

    root = visit(root)
    while waiting:
        for old, store in list(_slots(waiting.pop(), named)):
            if (new := visit(old)) is not old:
                store(new)
    return root


class _Named:
    """The slots of globals, classes and modules, each given out once a function has named it."""

    def __init__(self, scopes: Scopes) -> None:
        self._scopes = scopes
        self._names: set[str] = set()
        self._unnamed: dict[str, list[Slot]] = collections.defaultdict(list)

    def opens(self, holder: Any) -> bool:
        if issubclass(type(holder), type):
            return self._scopes.opens_class(holder)
        # A subclass of modules may load itself when it is looked at.
        return type(holder) is types.ModuleType and self._scopes.opens(vars(holder))

    def of_scope(self, holder: Any) -> Iterator[Slot]:
        is_class = issubclass(type(holder), type)
        if is_class:
            yield (type(holder), *holder.__bases__), _edited_in_place
        store = type.__setattr__ if is_class else setattr
        for name, value in list(vars(holder).items()):
            slot = value, functools.partial(store, holder, name)
            # A library may call any method.
            if name in self._names or (is_class and _is_method(value)):
                yield slot
            else:
                self._unnamed[name].append(slot)

    def of_function(self, function: types.FunctionType) -> Iterator[Slot]:
        if not self._scopes.opens(namespace := function.__globals__):
            return
        names = set(names_in(function.__code__))
        self._names |= names
        yield importable(function, names), _edited_in_place
        yield from _items(dict, namespace, [(name, namespace.get(name)) for name in sorted(names)])
        for name in sorted(names):
            yield from self._unnamed.pop(name, ())


def _is_method(value: Any) -> bool:
    return hasattr(type(value), "__get__")


def _may_reach(root: Any, wanted: type, visit: Callable[[type], object]) -> bool:
    """False if only the classes in `root`, which it visits, can hold a `wanted`.

    On a data set this is far faster than the walk.
    """
    level, seen = [root], {id(root)}
    while level:
        held = {id(x): x for x in filter(gc.is_tracked, gc.get_referents(*level))}
        level = [held[key] for key in held.keys() - seen]
        seen.update(held)
        found = set(map(type, level))
        if any(issubclass(kind, (wanted, types.FunctionType)) for kind in found):
            return True
        if passed_over := {kind for kind in found if issubclass(kind, _NOT_ENTERED)}:
            for kind in (x for x in level if issubclass(type(x), type)):
                visit(kind)
            level = [x for x in level if type(x) not in passed_over]
    return False


def _differ(new: Any, old: Any) -> bool:
    return any(x is not y for x, y in zip(new, old, strict=True))


@functools.lru_cache(maxsize=1024)
def _members(kind: Any) -> list[Any]:
    """The descriptors of its `__slots__`."""
    own = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return list(filter(inspect.ismemberdescriptor, own))


def _is_opaque(kind: Any) -> bool:
    is_known = issubclass(kind, (tuple, *_CONTAINERS, *_VIEWS))
    return not (is_known or kind.__dictoffset__ or _members(kind))


def _slots(holder: Any, named: _Named) -> Iterator[Slot]:
    kind = type(holder)
    if issubclass(kind, (type, types.ModuleType)):
        yield from named.of_scope(holder)
        return
    for base in _CONTAINERS:
        if issubclass(kind, base):
            items = list(dict.items(holder) if base is dict else enumerate(base.__iter__(holder)))
            yield from _items(base, holder, items)
    if issubclass(kind, _VIEWS):
        yield from ((held, _edited_in_place) for held in gc.get_referents(holder))
    elif kind is types.CellType:
        with contextlib.suppress(ValueError):  # it is still empty
            yield holder.cell_contents, functools.partial(setattr, holder, "cell_contents")
    elif kind is types.FunctionType:
        yield (holder.__closure__, holder.__kwdefaults__), _edited_in_place
        yield holder.__defaults__, functools.partial(setattr, holder, "__defaults__")
        yield from named.of_function(holder)
    elif issubclass(kind, functools.partial):
        state = holder.func, holder.args, holder.keywords, vars(holder)
        yield state, holder.__setstate__
    yield from _attributes(holder)


def _items(base: Any, holder: Any, items: list[tuple[Any, Any]]) -> Iterator[Slot]:
    """The slots of a container's items. They go through `base`, since a subclass may be frozen."""

    def store(key: Any, old: Any, new: Any) -> None:
        with contextlib.suppress(LookupError):
            if base.__getitem__(holder, key) is old:  # otherwise another thread has changed it
                base.__setitem__(holder, key, new)

    for key, value in items:
        if gc.is_tracked(value):
            yield value, functools.partial(store, key, value)


def _attributes(holder: Any) -> Iterator[Slot]:
    with contextlib.suppress(Exception):  # it has none, or is a proxy for nothing yet
        yield object.__getattribute__(holder, "__dict__"), _edited_in_place
    kind: Any = type(holder)
    for member in _members(kind):
        with contextlib.suppress(AttributeError):  # it was never set
            yield member.__get__(holder), functools.partial(member.__set__, holder)


def _edited_in_place(_: Any) -> None:
    """The store of a slot that holds only containers, which are never themselves replaced."""
