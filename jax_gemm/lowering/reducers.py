"""What XLA does for an epilogue that reduces: it joins the states that the kernel's slots hold.

Each reducer then gives an array of rows. That of "logsumexp" has two lines, as its state does.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jax_gemm.model.epilogue import REDUCERS, Epilogue

_PLAIN = {"sum": lax.reduce_sum, "max": lax.reduce_max, "min": lax.reduce_min}
_PLACES = {"argmax": lax.argmax, "argmin": lax.argmin}


def result_types(epilogue: Epilogue, rows: int) -> list[jax.ShapeDtypeStruct]:
    return [
        jax.ShapeDtypeStruct(
            (2, rows) if x == "logsumexp" else (rows,), "int32" if x in _PLACES else y
        )
        for x, y in zip(epilogue.reducers, epilogue.result_dtypes, strict=True)
    ]


def state_types(epilogue: Epilogue, slots: int, rows: int) -> list[jax.ShapeDtypeStruct]:
    each = zip(epilogue.reducers, epilogue.result_dtypes, strict=True)
    return [jax.ShapeDtypeStruct((REDUCERS[x].members, slots, rows), dtype) for x, dtype in each]


def joined(name: str, states: jax.Array) -> jax.Array:
    if name in _PLAIN:
        return _PLAIN[name](states[0], (0,))
    if name == "logsumexp":
        return _exponentials(*states)
    values, bits = states
    places = lax.bitcast_convert_type(bits, f"int{8 * bits.dtype.itemsize}").astype("int32")
    best = _PLAIN[name.removeprefix("arg")](values, (0,))
    wins = (values == best[None]) | jnp.isnan(values)
    return places.min(0, where=wins, initial=jnp.iinfo("int32").max)


def of_terms(name: str, terms: jax.Array) -> jax.Array:
    """The same from [row, column] terms, which is how `host` gets it."""
    if name in _PLACES:
        return _PLACES[name](terms, 1, "int32")
    if name == "logsumexp":
        return _exponentials(terms.T, jnp.ones_like(terms.T))
    return _PLAIN[name](terms, (1,))


def _exponentials(largest: jax.Array, totals: jax.Array) -> jax.Array:
    most = largest.max(0)
    return jnp.stack([most, (totals * jnp.exp(largest - most[None])).sum(0)])
