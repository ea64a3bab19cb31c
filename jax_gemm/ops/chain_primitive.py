"""A chain of small products. It is bound only while a shortcut is lowered, so it has no rules."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend import core

from jax_gemm.lowering import trial
from jax_gemm.lowering.chain import decide_chain
from jax_gemm.model.chain import Chain
from jax_gemm.routing.request import Request

_chain_p = core.Primitive("jax_gemm_chain")
_chain_p.multiple_results = True


def chained(
    chain: Chain, request: Request, arrays: Sequence[Any], results: Sequence[Any]
) -> list[jax.Array]:
    """`results` are their types."""
    return _chain_p.bind(*arrays, chain=chain, request=request, results=tuple(results))


_chain_p.def_abstract_eval(lambda *_, results, **__: results)
trial.register(
    _chain_p,
    lambda site, *operands, chain, request, results: decide_chain(site, operands, chain, request),
)
