"""An epilogue in JAX's operations, which is how `host` runs it."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_gemm.lowering import reducers
from jax_gemm.lowering.arithmetic import convert
from jax_gemm.model.epilogue import Broadcast, Epilogue, Step


def evaluate(
    epilogue: Epilogue, products: Sequence[jax.Array], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    shape = products[0].shape
    values: list[jax.Array] = []
    for step in epilogue.steps:
        if step.operation == "product":
            value = convert(products[step.number], step.dtype)
        elif step.operation == "operand":
            value = _broadcast(operands[step.number], epilogue.operands[step.number]).reshape(shape)
        else:
            value = _applied(step, shape, [values[at] for at in step.inputs])
        values.append(value)
    results = [values[at] for at in epilogue.results]
    if not epilogue.reducers:
        return results
    terms = (x.reshape(-1, epilogue.row_length) for x in results)
    return [*map(reducers.of_terms, epilogue.reducers, terms)]


def _broadcast(array: jax.Array, operand: Broadcast) -> jax.Array:
    held = array.reshape([size if stride else 1 for size, stride in operand.walk])
    return jnp.broadcast_to(held, [size for size, _ in operand.walk])


def _applied(step: Step, shape: tuple[int, ...], inputs: Sequence[jax.Array]) -> jax.Array:
    if step.operation == "constant":
        return jnp.full(shape, np.float64(step.value).astype(jnp.dtype(step.dtype)))
    if step.operation == "convert":
        return convert(inputs[0], step.dtype)
    if step.operation == "round_to_even":
        return jnp.rint(inputs[0])
    return getattr(lax, step.operation)(*inputs)
