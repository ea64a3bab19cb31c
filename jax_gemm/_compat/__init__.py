"""Our imports of JAX's private modules, and most of what differs between its versions."""

import contextlib
import copy
import importlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax._src import buffer_callback, callback, config, debugging, lib, pjit
from jax._src import core as private_core
from jax._src.interpreters import mlir as private_mlir
from jax._src.interpreters.mlir import _platforms_for_eqn
from jax._src.lax.lax import ragged_dot_general_p
from jax._src.sharding_impls import UNSPECIFIED
from jax.extend import core, source_info_util
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import ad, batching, mlir, partial_eval

# The parameters of `lax.dot_general_p` that we understand. Newer versions add others.
_DOT_PARAMETERS = frozenset(
    {"dimension_numbers", "precision", "preferred_element_type", "out_sharding"}
)
DEBUG_CALLBACKS = (debugging.debug_callback_p, debugging.debug_print_p)
_CALLBACKS = (
    callback.pure_callback_p,
    callback.io_callback_p,
    buffer_callback.buffer_callback_p,
    *DEBUG_CALLBACKS,
)
_FFI_ATTRIBUTES = "mhlo.backend_config"
_REAL_DTYPES = {  # by their names in MLIR
    **{f"{sign}i{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (4, 8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"f{x.upper()}".replace("_", ""): f"float{x}" for x in ("4_e2m1fn", "8_e4m3fn", "8_e5m2")},
    "bf16": "bfloat16",
    "f8E8M0FNU": "float8_e8m0fnu",
}
_JITTED = type(jax.jit(abs))
ShardingTypeError = private_core.ShardingTypeError


def foreign_feature(params: Mapping[str, Any]) -> str | None:
    """Something in a `dot_general`'s parameters that only JAX's own primitive can carry out."""
    sharding = params["out_sharding"]
    if sharding is not None and sharding.spec.unreduced:
        return "an unreduced result"
    return min(set(params) - _DOT_PARAMETERS, default=None)


def is_ragged_dot(eqn: core.JaxprEqn) -> bool:
    """Whether it is JAX's ragged product, with no offset or parameter that we do not know."""
    known = {*_DOT_PARAMETERS, "ragged_dot_dimension_numbers"}
    is_plain = all(name in known or value is None for name, value in eqn.params.items())
    return eqn.primitive is ragged_dot_general_p and is_plain


def abstract_eval(primitive: core.Primitive, *avals: Any, **params: Any) -> Any:
    aval, _effects = primitive.abstract_eval(*avals, **params)
    return aval


def batch_dot_general(
    axis_data: Any, operands: Sequence[Any], axes: Sequence[int | None], **params: Any
) -> tuple[jax.Array, int | None]:
    """JAX's own batching rule."""
    return batching.fancy_primitive_batchers[lax.dot_general_p](axis_data, operands, axes, **params)


def transpose_dot_general(cotangent: Any, lhs: Any, rhs: Any, **params: Any) -> Sequence[Any]:
    """JAX's own transpose rule. `jax.linear_transpose` mistakes the types of reduced shardings."""
    return ad.primitive_transposes[lax.dot_general_p](cotangent, lhs, rhs, **params)


def register_batching_rule(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    batching.fancy_primitive_batchers[primitive] = rule


def register_partitioning(primitive: core.Primitive, on_xla: Callable[..., Any]) -> None:
    """Under `jax_partitioning`, a primitive on an Explicit mesh must turn into JAX's own."""

    def rule(avals_in: Any, avals_out: Any, *operands: Any, **params: Any) -> Any:
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return primitive.bind(*operands, **params)
        partitioned = private_mlir.partition_fun(on_xla, primitive.multiple_results)  # type: ignore[attr-defined, unused-ignore]
        return partitioned(avals_in, avals_out, *operands, **params)

    getattr(private_core, "decompose_partition_rules", {})[primitive] = rule


def vary_together(*arrays: jax.Array) -> Sequence[jax.Array]:
    """Inside `shard_map`, a primitive's operands must all vary over the same mesh axes."""
    return private_core.auto_insert_reshard(*arrays)


def partitions(aval: Any) -> Sequence[Any]:
    return tuple(aval.sharding.spec.partitions)


def any_split(arrays: Sequence[Any]) -> bool:
    """Whether any array's type says that it differs between devices, or is marked as reduced."""
    return has_split(map(jax.typeof, arrays))


def has_split(avals: Iterable[Any]) -> bool:
    specs = (aval.sharding.spec for aval in avals)
    return any(any(spec.partitions) or spec.unreduced or spec.reduced for spec in specs)


def is_plain(avals: Sequence[Any]) -> bool:
    """Whether all are types of plain arrays, of known sizes, that are not marked as reduced."""
    are_arrays = all(type(aval) is jax.core.ShapedArray for aval in avals)
    are_sized = are_arrays and all(isinstance(size, int) for aval in avals for size in aval.shape)
    specs = (aval.sharding.spec for aval in avals)
    return are_sized and not any(spec.unreduced or spec.reduced for spec in specs)


def mesh_of(avals: Iterable[Any]) -> Any:
    return next(aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)


def is_split_explicitly(avals: Sequence[Any]) -> bool:
    """Whether their types say exactly what part of each a device holds, and not all of it."""
    meshes = [aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty]
    return is_plain(avals) and not any(mesh.auto_axes for mesh in meshes) and has_split(avals)


def without_mesh() -> contextlib.AbstractContextManager[None]:
    """A context with an empty mesh, for tracing with types that say nothing of devices."""
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ()))


def unsplit_like(aval: Any, shape: Sequence[int], dtype: Any) -> Any:
    """A type on the same mesh as `aval`, varying over the same axes."""
    sharding = aval.sharding.update(spec=jax.P(*[None] * len(shape)))
    return aval.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def run_edited(
    function: Callable[..., jax.Array],
    arguments: Sequence[Any],
    edit: Callable[[core.Jaxpr], list[core.JaxprEqn]],
) -> jax.Array:
    """Traces `function`, which returns one array, and runs the equations that `edit` gives."""
    closed = jax.make_jaxpr(function)(*arguments)
    # An equation's traceback stops where its trace began, and so lacks the user's line.
    here = source_info_util.current().traceback
    eqns = [
        x.replace(source_info=x.source_info.replace(traceback=here)) for x in edit(closed.jaxpr)
    ]
    jaxpr = closed.jaxpr.replace(eqns=eqns)
    (result,) = jax.core.eval_jaxpr(jaxpr, closed.consts, *jax.tree.leaves(arguments))
    return result


def edited(jaxpr: Any, edit: Callable[[core.Jaxpr], core.Jaxpr]) -> Any:
    """Applies `edit` to an open or a closed jaxpr. Newer versions of JAX do not tell them apart."""
    if isinstance(jaxpr, core.Jaxpr):
        return edit(jaxpr)
    inner = edit(jaxpr.jaxpr)
    return jaxpr if inner is jaxpr.jaxpr else jaxpr.replace(jaxpr=inner)


def with_jaxprs_edited(eqn: Any, edit: Callable[[Any], Any], opens_high: bool = False) -> Any:
    """`eqn` with `edit` applied to each jaxpr in it, open or closed, or itself if none changes.

    Under `jax_remat3` and `jax_scan3`, `checkpoint` and `scan` hold their jaxprs in a "high"
    primitive, an object that JAX expands later. Those are edited only with `opens_high`.
    """

    def each(value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return edit(value)
        is_high = hasattr(value, "expand") and isinstance(getattr(value, "params", None), dict)
        if is_high and opens_high and (params := changed(value.params)):
            value = copy.copy(value)
            vars(value).update(params, params=params)
        elif isinstance(value, tuple) and (items := changed(dict(enumerate(value)))):
            return getattr(value, "_make", tuple)(items.values())
        return value

    def changed(old: dict[Any, Any]) -> dict[Any, Any] | None:
        new = {name: each(value) for name, value in old.items()}
        return None if all(map(operator.is_, new.values(), old.values())) else new

    return eqn.replace(params=params) if (params := changed(eqn.params)) else eqn


def scan_counts(eqn: core.JaxprEqn) -> tuple[int, int]:
    """How many operands of a scan stay the same, and how many it carries. The rest are stacked."""
    if "ft_in" not in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    fixed, carried, _ = eqn.params["ft_in"].unpack()
    return len(fixed), len(carried)


def entry_type(aval: Any) -> Any:
    """The type of what a scan takes from an array at each step, or None if that axis is split."""
    first, *others = partitions(aval)
    sharding = aval.sharding.update(spec=jax.P(*others))
    return None if first else aval.update(shape=aval.shape[1:], sharding=sharding)


def with_more_operands(call: Any, body: Any, added: Sequence[Any], is_last: bool) -> Any:
    """A `jit` or a `scan` of `body`, which takes `added` before or after the call's operands."""
    params, count = {**call.params, "jaxpr": body}, len(added)

    def joined(own: Sequence[Any], new: Sequence[Any]) -> tuple[Any, ...]:
        return (*own, *new) if is_last else (*new, *own)

    defaults = {"in_shardings": UNSPECIFIED, "in_layouts": None}
    for name, default in {**defaults, "donated_invars": False, "linear": False}.items():
        if name in params:
            params[name] = joined(params[name], [default] * count)
    if "num_consts" in params and not is_last:
        params["num_consts"] += count
    if "ft_in" in params:
        flattree = importlib.import_module("jax._src.flattree")  # which older versions lack
        groups, at = list(params["ft_in"].unpack()), 2 if is_last else 0
        groups[at] = flattree.pack(joined([groups[at]], [flattree.nones(count)]))
        params["ft_in"] = flattree.pack(tuple(groups))
    return call.replace(invars=list(joined(call.invars, added)), params=params)


def new_jaxpr(like: core.Jaxpr, invars: Any, eqns: Any, outvars: Any) -> core.Jaxpr:
    debug_info = like.debug_info.with_unknown_names()
    return core.Jaxpr([], list(invars), list(outvars), list(eqns), debug_info=debug_info)


def with_constants_as_arguments(closed: Any) -> core.Jaxpr:
    """Of a traced function that has no others."""
    jaxpr = closed.jaxpr
    opened = new_jaxpr(jaxpr, jaxpr.constvars, jaxpr.eqns, jaxpr.outvars)
    return opened.replace(effects=jaxpr.effects, is_high=jaxpr.is_high)


def without_dead_code(jaxpr: core.Jaxpr) -> core.Jaxpr:
    if jaxpr.is_high:  # some high primitives do not declare what they write, so keep all the code
        return jaxpr
    return partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]


def tracer_test() -> Callable[[Any], bool]:
    """A test for whether a value is a tracer of the innermost transformation."""
    trace = private_core.trace_ctx.trace
    return lambda value: issubclass(type(value), jax.core.Tracer) and value._trace is trace


def is_constant(value: Any) -> bool:
    return not isinstance(value, jax.Array) and type(jax.typeof(value)) is jax.core.ShapedArray


def is_bare_call(call: Any) -> bool:
    """Whether a `jit` has no effects, and asks for no sharding or layout."""
    shardings, layouts = (
        (*call.params[f"in_{x}"], *call.params[f"out_{x}"]) for x in ("shardings", "layouts")
    )
    is_free = all(x is UNSPECIFIED for x in shardings) and all(x is None for x in layouts)
    return is_free and not call.effects


def is_jitted(function: Any) -> bool:
    return type(function) is _JITTED


def jitted_alike(jitted: Any, wrap: Callable[[Any], Any]) -> Any:
    """`jax.jit(wrap(f), **options)`, given `jax.jit(f, **options)`."""
    return pjit._cpp_pjit(wrap(jitted._fun), jitted._jit_info)


def after_clear_cache(then: Callable[[Any], None]) -> None:
    """Has `then(jitted)` follow `jitted.clear_cache()`, from the next `jax.jit` on."""
    original = pjit.jit_evict_fn

    def clear_cache(jitted: Any) -> None:
        original(jitted)
        then(jitted)

    pjit.jit_evict_fn = clear_cache


def is_transposed(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` is part of a backward pass. The equations nested in it are not marked so."""
    stack = eqn.source_info.name_stack.stack
    return any(type(x).__name__ == "Transform" and x.name == "transpose" for x in stack)


def conversion(like: core.JaxprEqn, atom: Any, dtype: Any) -> core.JaxprEqn:
    """An equation from the same line of source that converts `atom`."""
    params = {"new_dtype": jax.numpy.dtype(dtype), "weak_type": False, "sharding": None}
    converted = core.Var(atom.aval.update(dtype=params["new_dtype"], weak_type=False))
    return like.replace(
        primitive=lax.convert_element_type_p, invars=[atom], outvars=[converted], params=params
    )


def has_side_effects(eqn: core.JaxprEqn) -> bool:
    is_high = "_prim" in eqn.params
    return is_high or any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


@contextlib.contextmanager
def really_jitted() -> Iterator[None]:
    """Turns off the modes in which `jit` reruns a function eagerly: an eager rule would recurse."""
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        yield


@contextlib.contextmanager
def _with_settled_types(avals: Sequence[Any], symbols: Sequence[str] = ()) -> Iterator[None]:
    # The types were settled while tracing, perhaps under an x64 setting that has since ended. But
    # x64 also sets the width of symbolic sizes, which must match the rest of the module.
    is_static = all(isinstance(size, int) for aval in avals for size in aval.shape)
    is_wide = any(jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype for x in avals if symbols)
    turns_x64_on = is_static and (is_wide or not symbols)
    with (
        jax.enable_x64(True) if turns_x64_on else contextlib.nullcontext(),
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
    ):
        yield


def traced_for_lowering(function: Callable[..., Any], avals: Sequence[Any]) -> Any:
    with _with_settled_types(avals):
        # The lambda keeps JAX from taking the repr of `function` to name it.
        return jax.make_jaxpr(lambda *arrays: function(*arrays))(*avals)


def lower_function(
    function: Callable[..., Any], ctx: Any, values: Sequence[Any], avals: Sequence[Any]
) -> Any:
    """Lowers `function` of `values`, which need not be the operands that `ctx` describes."""

    def listed(*arrays: Any) -> list[Any]:
        return jax.tree.leaves(function(*arrays))

    # Each function of the module takes its symbolic sizes, even one that uses none of them.
    with _with_settled_types(avals, ctx.module_context.shape_poly_state.dim_vars):
        return mlir.lower_fun(listed, multiple_results=True)(ctx.replace(avals_in=avals), *values)


def lowered_without_callbacks(
    traced: Any, platform: str | None, callbacks: Sequence[core.Primitive] = _CALLBACKS
) -> Any:
    """Lowers with zeros in place of host callbacks, which JAX lowers only for a backend it has."""

    def as_zeros(ctx: Any, *_: Any, **__: Any) -> list[Any]:
        ctx.set_tokens_out(ctx.tokens_in)
        return [private_mlir.full_like_aval(ctx, 0, aval) for aval in ctx.avals_out]

    rules: Any = tuple((primitive, as_zeros) for primitive in callbacks)
    return traced.lower(
        lowering_platforms=platform and (platform,),
        _private_parameters=private_mlir.LoweringParameters(override_lowering_rules=rules),
    )


def platforms(ctx: Any) -> Sequence[str]:
    """The platforms that an equation is lowered for, heeding `compute_on`.

    Our rules ask this, since JAX's own dispatch fails on an uncached rule with several platforms.
    """
    return _platforms_for_eqn(ctx)


def _not_manual(mesh: Any, manual_axes: Any) -> int:
    return math.prod(size for name, size in mesh.shape.items() if name not in manual_axes)


def open_devices(axes: Any) -> int:
    """The devices of a lowering's axis context, but for the axes that a `shard_map` has taken."""
    is_mapped = hasattr(axes, "manual_axes")
    return _not_manual(axes.mesh, axes.manual_axes) if is_mapped else int(axes.num_devices)


@contextlib.contextmanager
def context_of(eqn: Any) -> Iterator[None]:
    """The settings, the mesh and the manual axes under which JAX would lower an equation."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
        varies = any(getattr(x.aval, "mat", None) and x.aval.mat.varying for x in eqn.invars)
        with (
            private_core.extend_axis_env_nd((x, mesh.shape[x]) for x in mesh.manual_axes),
            config._check_vma(varies or config._check_vma.value),
        ):
            yield


def open_devices_at(eqn: Any, outside: int) -> int:
    """As `open_devices`, for an equation that may lie in a `shard_map`."""
    with eqn.ctx.manager:
        mesh = jax.sharding.get_abstract_mesh()
    return min(outside, _not_manual(mesh, mesh.manual_axes)) if mesh.manual_axes else outside


def is_known_whole(avals: Sequence[Any]) -> bool:
    """Whether their types say that every device holds all of each."""
    shardings = [aval.sharding for aval in avals]
    meshes = [sharding.mesh for sharding in shardings if not sharding.mesh.empty]
    types_tell = bool(meshes) and not any(mesh.auto_axes for mesh in meshes)
    return types_tell and not any(any(x.spec.partitions) or x.spec.unreduced for x in shardings)


def producer(value: Any) -> Any:
    """The MLIR operation that made `value`, or None for an argument."""
    return None if isinstance(value.owner, mlir.ir.Block) else value.owner.operation


def first_through_call(ctx: Any, name: str, operands: Sequence[Any]) -> Any:
    """The first operand, passed through a function that also takes the others. XLA inlines it."""
    types, module = [x.type for x in operands], ctx.module_context
    dialect: Any = func  # its type stubs have other constructors
    with mlir.ir.InsertionPoint(module.module.body):
        function = dialect.FuncOp(name, (types, types[:1]), visibility="private")
    module.symbol_table.insert(function)
    with mlir.ir.InsertionPoint(block := function.add_entry_block()):
        dialect.ReturnOp([block.arguments[0]])
    return dialect.CallOp(function, list(operands)).result


def is_kept_argument(value: Any) -> bool:
    """Whether `value` is an argument of the whole program that the caller did not donate."""
    if producer(value) is not None:
        return False
    attributes = value.owner.owner.operation.attributes
    if "sym_name" not in attributes or attributes["sym_name"].value != "main":
        return False
    if "arg_attrs" not in attributes:
        return True
    own = attributes["arg_attrs"][mlir.ir.BlockArgument(value).arg_number]
    return "tf.aliasing_output" not in own and "jax.buffer_donor" not in own


def aliased_operand(call: Any) -> int | None:
    """The operand whose buffer a custom call's result takes."""
    aliases = call.opview.output_operand_aliases
    return stablehlo.OutputOperandAlias(aliases[0]).operand_index if aliases else None


def has_ffi_attribute(call: Any, name: str) -> bool:
    return _FFI_ATTRIBUTES in call.attributes and name in call.attributes[_FFI_ATTRIBUTES]


def ffi_attribute(call: Any, name: str) -> str | None:
    return call.attributes[_FFI_ATTRIBUTES][name].value if has_ffi_attribute(call, name) else None


def ffi_attributes(values: Mapping[str, bytes]) -> Any:
    return mlir.ir.DictAttr.get({name: mlir.ir.StringAttr.get(x) for name, x in values.items()})


def set_ffi_attributes(call: Any, attributes: Any) -> None:
    call.attributes[_FFI_ATTRIBUTES] = attributes


def static_shape(value: Any) -> tuple[int, ...] | None:
    tensor = mlir.ir.RankedTensorType(value.type)
    return tuple(tensor.shape) if tensor.has_static_shape else None


def aval_of(value: Any) -> Any:
    """The type of an MLIR value, or None unless it is a real array of a static shape."""
    element, shape = mlir.ir.RankedTensorType(value.type).element_type, static_shape(value)
    dtype = _REAL_DTYPES.get(str(element))
    return None if dtype is None or shape is None else jax.core.ShapedArray(shape, jnp.dtype(dtype))


def is_real_part_type(real: Any, whole: Any) -> bool:
    """Whether the elements of one MLIR value have the type of the other's real parts."""
    part, element = (mlir.ir.RankedTensorType(x.type).element_type for x in (real, whole))
    return isinstance(element, mlir.ir.ComplexType) and element.element_type == part


def integer_list(operation: Any, attribute: str) -> list[int]:
    return list(mlir.ir.DenseI64ArrayAttr(operation.attributes[attribute]))


def cudnn_version() -> int:
    """The version of the cuDNN that JAX has loaded, or 0."""
    versions: Any = lib.cuda_versions
    return int(versions.cudnn_get_version()) if versions else 0


def kernel_seconds(run: Callable[[], object]) -> float:
    """The time that CUPTI records in GPU kernels during `run`, which must wait for them.

    Mosaic's public profiler takes only a jitted function, and keeps every result alive.
    """
    from jax.experimental.mosaic.gpu import profiler

    cupti = profiler.mosaic_gpu_lib._mosaic_gpu_ext
    cupti._cupti_init()
    try:
        run()
    finally:
        kernels = cupti._cupti_get_timings(False)  # detaching CUPTI each time is slow
    return float(sum(milliseconds for _, milliseconds in kernels)) / 1000
