"""What the caller asked for, and the errors for what cannot be had."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax_gemm.families import FAMILIES
from jax_gemm.model.problem import Feature


class Pinned(NamedTuple):
    """An `implementation` for tests and measurements: one family, in a chosen configuration."""

    name: str
    # Is given the legal configurations. JAX takes a weak reference to it, so it is no `itemgetter`.
    pick: Callable[[Sequence[Any]], Any] = lambda legal: legal[0]
    multiprocessors: int | None = None  # to plan for, in place of the GPU's own
    planned_for: str | None = None  # a target, for which the GPU then stands in
    sorts_pairs: bool = False  # run an indexed product as a ragged one, where it can be
    narrow: str | None = None  # read just these operands as codes: "", "a", "b" or "ab"


class Request(NamedTuple):
    name: str | None  # the caller's `implementation`
    derived: bool = False  # this product is a derivative of the caller's
    batch_invariant: bool = False
    recognised: bool = False  # `accelerate` found it in plain JAX, so an outer one applies to it
    pinned: Pinned | None = None

    @property
    def allows_xla(self) -> bool:
        return self.name in (None, "xla") and not self.batch_invariant

    @property
    def regroups(self) -> bool:
        """Whether a product may be fused or recognised, a choice that depends on its batch."""
        return self.name != "xla" and not self.batch_invariant

    def for_derivative(self) -> "Request":
        return self._replace(derived=True)

    def filled_by(self, outer: "Request") -> "Request":
        """This request, with the settings left at their defaults taken from an outer wrapper."""
        name, invariant = self.name or outer.name, self.batch_invariant or outer.batch_invariant
        checked_request("accelerate", name, invariant)
        return self._replace(name=name, batch_invariant=invariant)


class RefusalError(ValueError):
    """What was asked for cannot run this product."""


def checked_request(operation: str, name: object, batch_invariant: bool = False) -> Request:
    pinned = name if isinstance(name, Pinned) else None
    name = pinned.name if pinned else name
    names = ("native", "xla", *FAMILIES)
    if name is not None and not (isinstance(name, str) and name in names):
        raise ValueError(
            f"{operation}: unknown implementation {name!r}. Use None or one of {_listed(names)}."
        )
    if not isinstance(batch_invariant, bool):
        raise TypeError(f"{operation}: batch_invariant is {batch_invariant!r}, not True or False.")
    invariant = [x.name for x in FAMILIES.values() if Feature.INVARIANCE in x.features]
    if batch_invariant and name not in (None, "native", *invariant):
        raise ValueError(
            f"{operation}: implementation {name!r} is not batch-invariant. "
            f"Use None, 'native' or one of {_listed(invariant)}."
        )
    return Request(name, batch_invariant=batch_invariant, pinned=pinned)


def refuse(request: Request, product: object, cause: str, able: Sequence[str]) -> RefusalError:
    if request.batch_invariant and not able:
        return RefusalError(
            f"jax_gemm: the product {product} cannot be batch-invariant: {cause}. "
            "Change that, or leave out batch_invariant."
        )
    return RefusalError(
        f"jax_gemm: implementation {request.name!r} cannot run the product {product}: {cause}. "
        f"These can: {_listed(able if request.batch_invariant else [*able, 'xla'])}."
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))
