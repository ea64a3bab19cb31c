"""`accelerate` around jitted functions and itself, under JAX's checks and modes, and at length."""

import contextlib
import functools
import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import assert_close_trees, check, details, native, normal, products
from jax import P, lax
from jax.experimental import checkify
from support import chosen, integers, matmul_on, run_python, spec

import jax_gemm
from jax_gemm import accelerate

X, W = map(jnp.asarray, normal("float32", (8, 8), (8, 8)))
SIZES, CHOICES = np.int32([3, 5]), np.int32([1, 0] * 4)

KINDS = {
    "plain": lambda x, w: x @ w,
    "gram": lambda x, w: x @ x.T,
    "fused": lambda x, w: jnp.tanh(x @ w),
    "gated": lambda x, w: jax.nn.silu(x @ w) * (x @ -w),
    "indexed": lambda x, w: x[:, None] @ jnp.stack([w, -w])[CHOICES],
    "ragged": lambda x, w: lax.ragged_dot(x, jnp.stack([w, -w]), SIZES),
    "fused ragged": lambda x, w: jnp.tanh(lax.ragged_dot(x, jnp.stack([w, -w]), SIZES)),
}
BETWEEN = {
    "nothing": lambda f: f,
    "jit": lambda f: lambda *x: jax.jit(f)(*x),
    "vmap": lambda f: lambda x, w: jax.vmap(f, (0, None))(x[None], w)[0],
    "grad": lambda f: jax.value_and_grad(lambda *x: (f(*x) ** 2).sum()),
}
each_kind = pytest.mark.parametrize("function", KINDS.values(), ids=KINDS)


@contextlib.contextmanager
def compilations():
    """The names of what JAX traces and compiles inside."""
    events = []

    def listener(event, *_, **__):
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listener)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listener)


@each_kind
def test_a_jitted_function_is_not_traced_again(function):
    jitted = jax.jit(function)
    assert_close_trees(native(jitted)(X, W), function(X, W))
    with compilations() as events:
        native(jitted)(X, W)
    assert events == []


@each_kind
def test_an_eager_function_is_not_compiled_again(function):
    native(function)(X, W)
    with compilations() as events:
        native(function)(X, W)
    assert events and not [event for event in events if "backend_compile" in event]


def test_a_jitted_function_keeps_its_methods_and_options():
    @functools.partial(jax.jit, static_argnames="count", donate_argnums=0)
    def power(x, count):
        return functools.reduce(jnp.matmul, [x] * count)

    ours, donated = native(power), W + 0
    assert ours.lower(W, count=3).as_text().count("@jax_gemm_host") == 2
    assert "jax_gemm" in str(ours.trace(W, 3).jaxpr) and ours.eval_shape(W, 2).shape == W.shape
    assert "jax_gemm" not in power.lower(W, 3).as_text() and ours.__name__ == "power"
    assert_close_trees(ours(donated, 2), W @ W)
    assert donated.is_deleted()


def test_clearing_a_jitted_function_s_cache_clears_the_wrapper_s():
    scale = [1]
    jitted = jax.jit(lambda x: x @ x * scale[0])
    ours = native(native(jitted))
    ours(W)
    scale[0] = 2
    jitted.clear_cache()
    assert_close_trees(ours(W), W @ W * 2)


@pytest.mark.parametrize("library", ["equinox", "nnx"])
def test_so_does_a_library_s_jit(request, library):
    jit = eqx.filter_jit if library == "equinox" else request.getfixturevalue("nnx").jit
    jitted = jit(KINDS["fused"])
    ours = native(jitted)
    assert "jax_gemm_host" in ours.lower(X, W).as_text()
    assert "jax_gemm" not in jitted.lower(X, W).as_text()
    assert_close_trees(ours(X, W), jitted(X, W))
    with compilations() as events:
        ours(X, W)
    assert events == []


@each_kind
@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_the_outer_wrapper_fills_what_the_inner_left(target, function, between):
    def routes(inner, **outer):
        nested = accelerate(between(accelerate(function, implementation=inner)), **outer)
        shapes = spec("bfloat16", 8, 1024), spec("bfloat16", 1024, 1024)
        shapes = shapes[::-1] if function is KINDS["gram"] else shapes
        return products(nested, *shapes)

    for inner, outer in [(None, "xla"), (None, "simt"), ("simt", "xla")]:
        found = routes(inner, implementation=outer)
        assert {x.implementation for x in found} <= {inner or outer}
        assert found or (inner or outer) == "xla"  # JAX's own ragged product is not listed
    invariant = routes(None, batch_invariant=True)
    assert invariant and all("batch-invariant" in x.reason for x in invariant)


@each_kind
@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_wrappers_in_wrappers_are_right(function, between):
    ours = accelerate(between(native(function)), batch_invariant=True)
    plain = function if between is BETWEEN["vmap"] else between(function)  # JAX cannot map ragged
    assert_close_trees(jax.jit(ours)(X, W), jax.jit(plain)(X, W), 1e-4)


def test_an_inner_wrapper_still_fuses(target):
    nested = native(lambda x, w: accelerate(KINDS["fused"])(x, w), "simt")
    assert "fused with tanh" in details(nested, X, W)[0]


@each_kind
def test_no_tracer_leaks(function):
    with jax.checking_leaks():
        check(function, X, W)
        assert_close_trees(native(function)(X, W), function(X, W))


BAD = {
    "index": (lambda x, w, i: x[:, None] @ jnp.stack([w, w])[CHOICES + i], checkify.index_checks),
    "division": (lambda x, w, i: (x @ w) / (1 - i + 0 * w), checkify.div_checks),
    "nan in the epilogue": (lambda x, w, i: jnp.log((x @ w) ** 2 - 99 * i), checkify.nan_checks),
    "nan in the product": (lambda x, w, i: jnp.where(i, jnp.inf, x) @ w, checkify.nan_checks),
    "nan in gram": (lambda x, w, i: (y := x * jnp.where(i, jnp.inf, 1)) @ y.T, checkify.nan_checks),
}


@pytest.mark.parametrize(("function", "errors"), BAD.values(), ids=BAD)
@pytest.mark.parametrize("mapped", [False, True])
def test_checkify_finds_the_same_errors(function, errors, mapped):
    def checked(function, i):
        if mapped:
            function = jax.vmap(function, (0, None, None))
        error, result = jax.jit(checkify.checkify(function, errors))(X[None] if mapped else X, W, i)
        return error.get(), result

    for i in np.int32([0, 1]):
        (message, result), (expected, value) = checked(native(function), i), checked(function, i)
        assert (message is None, expected is None) == (i == 0, i == 0)
        assert message is None or message.split()[:3] == expected.split()[:3]
        assert_close_trees(result, value, 1e-4)


def each_pair(take):
    return lambda stack, i: jax.vmap(lambda x, j: x @ take(stack, j))(stack[:2], i)


INDEXED = {
    "clamped": lambda stack, i: stack[:2] @ stack[i],
    "clipped": lambda stack, i: stack[:2] @ stack.at[i].get(mode="clip"),
    "filled": lambda stack, i: jnp.take(stack, i, 0) @ stack[:2],
    "both sides": lambda stack, i: stack[0 * i] @ stack[i],
    "mapped": each_pair(lambda stack, j: stack[j]),
    "mapped slice": each_pair(lambda stack, j: lax.dynamic_slice(stack, (j, j, j), (1, 8, 8))[0]),
}
AROUND = {
    "grad": lambda f: jax.grad(lambda *x: f(*x).sum()),
    "jvp": lambda f: lambda stack, i: jax.jvp(lambda x: f(x, i), (stack,), (stack,)),
    "vmap": lambda f: lambda stack, i: jax.vmap(f)(stack[None], i[None]),
}


def assert_same_index_errors(ours, plain):
    stack = integers((4, 8, 8), "float32")
    checked = [jax.jit(checkify.checkify(f, checkify.index_checks)) for f in (ours, plain)]
    for i in np.int32([[0, 0], [0, 9], [-19, 0]]):
        (error, result), (expected, value) = (f(stack, i) for f in checked)
        if i.any():  # the message also has the array's shape, which vmap may have added to
            assert re.search(r"index -?\d+ is", expected.get())[0] in error.get()
        else:
            assert error.get() is None
        jax.tree.map(np.testing.assert_array_equal, result, value)


@pytest.mark.parametrize("function", INDEXED.values(), ids=INDEXED)
@pytest.mark.parametrize("around", AROUND.values(), ids=AROUND)
def test_checkify_names_the_same_index_through_a_transformation(function, around):
    assert_same_index_errors(around(native(function)), around(function))


@pytest.mark.parametrize("is_inside", [False, True])
def test_checkify_enters_a_checkpoint_whose_take_was_opened(is_inside):
    def loss(stack, i):
        taken = jnp.take(stack, i, 0, mode="clip")
        return (stack[:2] @ taken * taken).sum()

    plain = jax.grad(jax.checkpoint(loss))
    ours = jax.grad(jax.checkpoint(native(loss))) if is_inside else native(plain)
    assert_same_index_errors(ours, plain)


@pytest.mark.parametrize("is_inside", [False, True])
@pytest.mark.parametrize("check_vma", [False, True])
def test_and_a_shard_map(is_inside, check_vma):
    def function(stack, i):
        return (stack[:1] @ jnp.take(stack, i, 0), -stack)[0]  # with a value that is not used

    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
    mapped = jax.shard_map(mesh=mesh, in_specs=(P(), P("x")), out_specs=P("x"), check_vma=check_vma)
    ours = mapped(native(function)) if is_inside else native(mapped(function))
    assert_same_index_errors(ours, mapped(function))


# Each is right if i is 0. No gradient needs the value that is wrong if it is 1.
UNUSED = {
    "nan": lambda x, i: jnp.log(((x @ W) ** 2).sum() * (1 - 2 * i)),
    "division": lambda x, i: (x @ W).sum() + 1 / (1.0 - i),
    "index": lambda x, i: (x @ W + W[CHOICES + 9 * i]).sum(),
    "in a call": jax.jit(lambda x, i: (x @ W).sum() + jnp.sqrt(-1.0 * i)),
}
OUTSIDE = {
    "nothing": lambda f: f,
    "jit": jax.jit,
    "vmap": lambda f: lambda x, i: jax.vmap(f, (None, 0))(x, jnp.stack([0 * i, i])),
    "grad": lambda f: jax.grad(lambda x, i: (f(x, i) * x).sum()),
    "scan": lambda f: lambda x, i: lax.scan(lambda x, i: (f(x, i), None), x, i[None])[0],
}


@pytest.mark.parametrize("loss", UNUSED.values(), ids=UNUSED)
@pytest.mark.parametrize("outside", OUTSIDE.values(), ids=OUTSIDE)
def test_checkify_sees_values_that_are_not_used(loss, outside):
    step = jax.grad(lambda x, i: loss(x, i).astype(x.dtype))
    ours, plain = (
        jax.jit(checkify.checkify(outside(f), checkify.all_checks)) for f in (native(step), step)
    )
    for i in np.int32([0, 1]):
        (error, result), (expected, value) = ours(X, i), plain(X, i)
        assert error.get() == expected.get() and bool(error.get()) == i
        assert_close_trees(result, value, 1e-4)


def test_checking_them_repeats_no_effect():
    calls = []

    def function(x, count):
        count[...] += 1
        jax.debug.callback(lambda: calls.append(1))
        jnp.log(-(x**2))
        return x @ x

    def counted(x):
        return native(function)(x, count := jax.new_ref(0)), count[...]

    error, (_, count) = jax.jit(checkify.checkify(counted, checkify.nan_checks))(X)
    jax.effects_barrier()
    assert "nan generated by primitive: log" in error.get() and (count, calls) == (1, [1])


def test_a_function_with_unused_values_can_be_transposed():
    ours = native(lambda x: (x @ W, jnp.sin(W))[0])
    assert_close_trees(jax.linear_transpose(ours, X)(X), (X @ W.T,))
    assert_close_trees(jax.linear_transpose(jax.jit(ours), X)(X), (X @ W.T,))


@pytest.mark.skipif("jax_partitioning" not in jax.config.values, reason="needs a newer JAX")
def test_unused_values_under_jax_s_own_partitioning(request):
    def function(x):
        return (x @ W, jnp.log(x))[0]

    request.addfinalizer(functools.partial(jax.config.update, "jax_partitioning", False))
    jax.config.update("jax_partitioning", True)
    with jax.set_mesh(jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Explicit,))):
        x = jax.device_put(X, P("x"))
        ours, plain = (jax.jit(f, keep_unused=True)(x) for f in (accelerate(function), function))
    assert_close_trees(ours, plain)


def test_a_function_with_no_product_gains_no_equation():
    def function(x):
        return (jnp.sin(x), jnp.log(x))[0]

    assert str(jax.make_jaxpr(native(function))(X)) == str(jax.make_jaxpr(function)(X))


def test_a_users_own_checks_cost_no_fusion():
    def function(x, w):
        checkify.check(x.sum() < 99, "too large")
        return jnp.tanh(x @ w)

    assert "fused" in details(checkify.checkify(native(function)), X, W)[0]


def test_a_tracing_error_names_the_function():
    def branches_on_a_value(x):
        return x if x.sum() > 0 else -x

    for wrap in (native, jax_gemm.explain):
        with pytest.raises(jax.errors.TracerBoolConversionError, match="function branches_on_a_v"):
            wrap(branches_on_a_value)(X)


def repeated(step, count):
    return lambda y: functools.reduce(lambda y, _: step(y), range(count), y)


def step_up(y):
    return jnp.maximum(y, 0) + 1


LONG = {
    "in one call": jax.jit(repeated(step_up, 400)),
    "in many calls": repeated(jax.jit(repeated(step_up, 40)), 40),
    "in no call": repeated(step_up, 1000),
    "transpositions": lambda y: repeated(jnp.transpose, 1500)(y) @ y,
}


@pytest.mark.parametrize("tail", LONG.values(), ids=LONG)
def test_a_very_long_function(tail):
    check(lambda x: tail(x @ x), integers((4, 4), "float32"))


@pytest.mark.parametrize(
    "tail",
    [
        lambda y: jnp.sin(y) ** y,
        repeated(jnp.sqrt, 26),
        repeated(lax.asinh, 5),
        repeated(jnp.tanh, 40),
    ],
)
def test_an_epilogue_too_slow_to_compile_is_left_to_xla(target, tail):
    ours = native(lambda x: jax.jit(tail)(x @ x), "hopper")
    (product,) = products(ours, spec("float16", 4096, 4096))
    assert product.implementation == "hopper" and "fused" not in product.details


def summed(matmul):
    return lambda x: lax.reduce(
        x, np.float32(0), lambda a, b: matmul(jnp.stack([a, b]), jnp.ones(2, x.dtype)), (0,)
    )


def test_a_product_inside_a_reducer():
    x = jnp.arange(4, dtype="float32")
    assert native(summed(jnp.matmul))(x) == 6
    for matmul in (matmul_on("native"), jax.jit(matmul_on("native"))):
        with pytest.raises(ValueError, match=r"cannot run inside the function that a .*reduce"):
            summed(matmul)(x)


@pytest.mark.parametrize("nested", [False, True])
def test_ragged_gradients_from_float32_stay_on_the_tensor_cores(target, nested):
    def loss(x, w, sizes):
        return (lax.ragged_dot(x, w, sizes, preferred_element_type="float32") ** 2).sum()

    step = accelerate(jax.grad(jax.jit(loss) if nested else loss, (0, 1)))
    operands = spec("bfloat16", 4096, 1024), spec("bfloat16", 8, 1024, 2048), spec("int32", 8)
    assert chosen(step, *operands) == ["hopper"] * 3


def test_only_a_gradient_rounds_a_float32_operand():
    x, w = np.float32([[1 + 2**-10, -1]]), np.ones((1, 2, 1), jnp.bfloat16)

    def forward(x, w):
        return lax.ragged_dot(x, w, np.int32([1]), preferred_element_type="float32").astype(w.dtype)

    assert native(forward)(x, w).item() == 2**-10

    def loss(x, w):
        return (lax.ragged_dot(x, w, SIZES, preferred_element_type="float32") * X.round()).sum()

    operands = integers((8, 8), "bfloat16"), integers((2, 8, 8), "bfloat16")
    check(jax.grad(loss, (0, 1)), *operands, tolerance=0)


def test_a_gate_is_fused_where_shard_map_marks_what_varies():
    mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    columns = P(None, "x")
    layer = jax.shard_map(
        lambda x, w, v: jax.nn.silu(x @ w) * (x @ v),
        mesh=mesh,
        in_specs=(P(), columns, columns),
        out_specs=columns,
    )
    operands = [np.asarray(x) for x in (X, W, W.T)]
    check(layer, *operands, fused=1)
    assert "a second product" in details(native(layer), *operands)[0]


@pytest.mark.parametrize("mode", ["remat3", "scan3", "custom_vjp3", "partitioning"])
def test_the_modes_of_jax(mode):
    if not hasattr(jax.config, f"jax_{mode}"):
        pytest.skip(f"this JAX has no jax_{mode}")
    code = """
        import jax, jax.numpy as jnp, jax_gemm, numpy as np
        jax.config.update("jax_num_cpu_devices", 2)

        @jax.checkpoint
        def layer(x, w):
            return jax.nn.relu(x @ w) @ (w @ w.T)

        def layers(x, w):
            return jax.lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0]

        def direct(x, w):
            return jax_gemm.gemm(x, jax_gemm.gram(w), x, beta=2)

        def only_effects(x, w):
            ref = jax.new_ref(x)
            jax.checkpoint(lambda x: ref.__setitem__(..., x @ w))(x)
            return ref[...]

        def same(ours, plain, *operands):
            np.testing.assert_array_equal(jax.jit(ours)(*operands), jax.jit(plain)(*operands))

        x, w = np.random.default_rng(0).integers(-1, 2, (2, 8, 8)).astype("float32")
        for function in (layers, only_effects, jax.grad(lambda x, w: layer(x, w).sum())):
            same(jax_gemm.accelerate(function, implementation="native"), function, x, w)
        with jax.set_mesh(jax.make_mesh((2,), ("x",))):
            x, w = jax.device_put(x, jax.P("x")), jax.device_put(w, jax.P())
            same(jax_gemm.accelerate(layer), layer, x, w)
            same(direct, lambda x, w: x @ (w @ w.T) + 2 * x, x, w)
    """
    run_python(code, JAX_PLATFORMS="cpu", **{f"JAX_{mode.upper()}": "1"})
