"""A mixture-of-experts layer: each token's weighted sum over the experts that it was sent to."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_gemm import _compat
from jax_gemm.experts.passes import NAME, Arrays, Settings, layer
from jax_gemm.lowering.mesh.explicit import with_auto_axes
from jax_gemm.model.problem import Pairing
from jax_gemm.ops import operands
from jax_gemm.ops.quantized import Quantized
from jax_gemm.ops.ragged_primitive import check_rows
from jax_gemm.routing.request import checked_request


def expert_mlp(
    x: ArrayLike,
    w_in: ArrayLike | Quantized,
    w_out: ArrayLike | Quantized,
    experts: ArrayLike,
    weights: ArrayLike,
    *,
    activation: Callable[[jax.Array], jax.Array] = jax.nn.silu,
    b_in: ArrayLike | None = None,
    b_out: ArrayLike | None = None,
    interleaved: bool = False,
    group_offset: ArrayLike | None = None,
    precision: Any = None,
    implementation: str | None = None,
) -> jax.Array:
    """Each token's weighted sum of `(activation(x @ gate) * (x @ up)) @ w_out` over its experts.

    It has the type that x and the matrices promote to, and gradients in reverse mode only.

    Args:
        x: The tokens, `[..., D]`.
        w_in: `[E, D, 2F]`: each expert's gate, and then its up. With `[E, D, F]` there is no gate,
            and an expert gives `activation(x @ w_in) @ w_out`.
        w_out: `[E, F, O]`. Either may be `Quantized`.
        experts, weights: Integers and floats, `[..., k]`. An expert may repeat. One that is out of
            range, or negative, adds nothing, whatever its weight.
        activation: An elementwise function.
        b_in, b_out: Biases, `[E, 2F]` or `[E, F]`, and `[E, O]`.
        interleaved: The gate is the even columns of `w_in` and `b_in`, and up the odd ones.
        group_offset: One integer, which may be traced. The matrices and biases are then those of
            the experts from that one on, and all others add nothing.
        precision, implementation: As for `matmul`.

    Examples:
        >>> x, w_in, w_out = jnp.ones((2, 1)), jnp.ones((3, 1, 2)), jnp.arange(3.0).reshape(3, 1, 1)
        >>> experts, weights = [[1, 2], [2, 7]], jnp.full((2, 2), 0.5)
        >>> expert_mlp(x, w_in, w_out, experts, weights, activation=jax.nn.relu).tolist()
        [[1.5], [1.0]]
    """
    checked_request(NAME, implementation)
    if not callable(activation):
        raise TypeError(f"{NAME}: activation is {activation!r}, but must be a function.")
    given = Arrays(x, w_in, w_out, weights, b_in, b_out)._asdict()
    arrays = Arrays(**{name: _checked(name, y) for name, y in given.items() if name != "captured"})
    experts = operands.as_integers(NAME, "experts", experts)
    offset = 0 if group_offset is None else operands.as_offset(NAME, group_offset)
    pairing = _checked_pairing(arrays, experts, interleaved)
    check_rows(experts.size)

    settings = Settings(activation, pairing, operands.settled_precision(precision), implementation)
    hidden = jax.ShapeDtypeStruct((experts.size, arrays.w_out.shape[1]), arrays.dtype)
    _, captured = _opened(activation, hidden)
    # `jit` would keep the arrays that the activation holds today.
    run = _of_arrays if captured or not _is_hashable(activation) else _jitted
    return run(settings, jnp.asarray(experts), jnp.asarray(offset), arrays)


def _checked(name: str, value: Any) -> Any:
    is_matrix = name in ("w_in", "w_out")
    if (value is None and name in ("b_in", "b_out")) or (
        is_matrix and isinstance(value, Quantized)
    ):
        return value
    array = jnp.asarray(operands.as_array(NAME, name, value))
    operands.check_floats(NAME, name, array, ", or Quantized" * is_matrix)
    return array


def _checked_pairing(arrays: Arrays, experts: Any, interleaved: Any) -> Pairing | None:
    def refuse(name: str, shape: Any, wanted: str) -> ValueError:
        return ValueError(f"{NAME}: {name} has the shape {shape}, but must {wanted}.")

    x, w_in, w_out = arrays[:3]
    for name, stack in (("w_in", w_in), ("w_out", w_out)):
        if stack.ndim != 3 or 0 in stack.shape:
            raise refuse(name, stack.shape, "have a matrix for each expert, and not be empty")
    (count, width, columns), (_, hidden, outputs) = w_in.shape, w_out.shape
    if x.shape[-1:] != (width,):
        raise refuse("x", x.shape, f"end in {width}, for w_in of {w_in.shape}")
    if w_out.shape[0] != count or columns not in (hidden, 2 * hidden):
        wanted = f"have {count} matrices, of {columns} rows or half that, for w_in of {w_in.shape}"
        raise refuse("w_out", w_out.shape, wanted)
    if experts.ndim != x.ndim or experts.shape[:-1] != x.shape[:-1]:
        raise refuse("experts", experts.shape, f"have a row for each token in x of {x.shape}")
    shapes = {"weights": experts.shape, "b_in": (count, columns), "b_out": (count, outputs)}
    for name, shape in shapes.items():
        if (array := getattr(arrays, name)) is not None and array.shape != shape:
            raise refuse(name, array.shape, f"have {shape}")
    if not isinstance(interleaved, bool):
        raise TypeError(f"{NAME}: interleaved is {interleaved!r}, not True or False.")
    if interleaved and columns == hidden:
        raise refuse("w_in", w_in.shape, f"have {2 * hidden} columns to be interleaved")
    return None if columns == hidden else "interleaved" if interleaved else "halves"


def _is_hashable(activation: object) -> bool:
    try:
        hash(activation)
    except TypeError:
        return False
    return True


def _opened(activation: Callable[..., Any], hidden: Any) -> tuple[Callable[..., Any], list[Any]]:
    """The activation as a function of its input and of the arrays that it holds, and those."""
    traced, result = jax.make_jaxpr(lambda x: activation(x), return_shape=True)(hidden)
    if getattr(result, "shape", None) != hidden.shape:
        raise ValueError(
            f"{NAME}: activation must be elementwise, but turns the shape {hidden.shape} into "
            f"{jax.tree.map(np.shape, result)}."
        )
    return lambda x, *held: jax.core.eval_jaxpr(traced.jaxpr, held, x)[0], list(traced.consts)


def _of_arrays(settings: Settings, experts: Any, offset: Any, arrays: Arrays) -> jax.Array:
    dtype, shape = arrays.dtype, (*experts.shape[:-1], arrays.w_out.shape[2])
    leaves, tree = jax.tree.flatten((experts, offset, arrays))

    def of_leaves(*leaves: Any) -> list[jax.Array]:
        experts, offset, arrays = jax.tree.unflatten(tree, _compat.vary_together(*leaves))
        if 0 in experts.shape:
            return [jnp.zeros_like(arrays.x, dtype, shape)]
        x, weights = (y.reshape(-1, y.shape[-1]) for y in (arrays.x, arrays.weights))
        local = _local(experts.reshape(weights.shape), offset, arrays.w_in.shape[0])
        hidden = jnp.zeros_like(x, dtype, (experts.size, arrays.w_out.shape[1]))
        activation, captured = _opened(settings.activation, hidden)
        arrays = arrays._replace(x=x, weights=weights, captured=captured)
        return [layer(settings._replace(activation=activation), local, arrays).reshape(shape)]

    avals = list(map(jax.typeof, leaves))
    if not _compat.has_split(avals):
        return of_leaves(*leaves)[0]
    tokens = jax.typeof(arrays.x)
    spec = jax.P(*_compat.partitions(tokens)[:-1], None)
    sharding = jax.NamedSharding(_compat.mesh_of(avals), spec)
    result = tokens.update(shape=shape, dtype=dtype, sharding=sharding)
    return with_auto_axes(of_leaves, avals, [result])(*leaves)[0]


_jitted = jax.jit(_of_arrays, static_argnums=0)


def _local(experts: jax.Array, offset: jax.Array, count: int) -> jax.Array:
    experts, offset = operands.as_int32(experts), operands.as_int32(offset).reshape(())
    place = experts - offset  # this can wrap around only to below zero
    return jnp.where((experts >= 0) & (place >= 0) & (place < count), place, count)
