"""`accelerate(fn)` does to Python objects and Flax NNX graphs what `fn` does."""

import collections
import contextlib
import dataclasses
import functools
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerate_support import assert_close_trees, native, normal

from jax_gemm import accelerate

X, W = map(jnp.asarray, normal("float32", (4, 8), (8, 8)))
LAST = {}


@pytest.fixture(params=[False, True], ids=["", "checking_leaks"])
def with_and_without_leak_checks(request):
    with jax.checking_leaks() if request.param else contextlib.nullcontext():
        yield


def assert_is_the_product(value):
    assert isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    assert_close_trees(value, X @ W)


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def in_a_cycle(y):
    holder = types.SimpleNamespace(value=y)
    holder.itself = holder
    return holder


def in_a_thread_local(y):
    holder = threading.local()
    holder.value = y
    return holder


def deeply(y):
    return functools.reduce(lambda inner, _: Frozen(inner), range(3000), y)


def innermost(holder):
    while isinstance(holder, Frozen):
        holder = holder.value
    return holder


Pair = collections.namedtuple("Pair", "first second")

HOLDERS = {
    "frozen": (Frozen, lambda x: x.value),
    "slots": (Slotted, lambda x: x.value),
    "cycle": (in_a_cycle, lambda x: x.itself.value),
    "deep": (deeply, innermost),
    "tuples": (lambda y: Frozen(Pair((1, y), 2)), lambda x: x.value.first[1]),
    "mixed keys": (lambda y: {1: y, "a": 2}, lambda x: x[1]),
    "long": (
        lambda y: [[{}] for _ in range(999)] + [Slotted({"y": y})],
        lambda x: x[-1].value["y"],
    ),
    "deque": (lambda y: collections.deque([y]), lambda x: x[0]),
    "proxy": (lambda y: types.MappingProxyType({"y": y}), lambda x: x["y"]),
    "view": (lambda y: {"y": y}.values(), lambda x: next(iter(x))),
    "built-in method": (lambda y: [y].copy, lambda x: x()[0]),
    "thread-local": (in_a_thread_local, lambda x: x.value),
    "keyword default": (lambda y: lambda *, y=y: y, lambda x: x()),
    "closure": (lambda y: lambda: y, lambda x: x()),
    "partial": (lambda y: functools.partial(jnp.multiply, y), lambda x: x(1)),
    "vjp": (lambda y: jax.vjp(lambda z: z * y, y)[1], lambda x: x(jnp.ones_like(X))[0]),
}


@pytest.mark.parametrize(("wrap", "unwrap"), HOLDERS.values(), ids=HOLDERS)
@pytest.mark.usefixtures("with_and_without_leak_checks")
def test_any_object_comes_back(wrap, unwrap):
    def function(x, w):
        return wrap(x @ w)

    assert_is_the_product(unwrap(native(function)(X, W)))
    assert_is_the_product(jax.jit(lambda *operands: unwrap(native(function)(*operands)))(X, W))


@pytest.mark.usefixtures("with_and_without_leak_checks")
def test_state_is_kept_wherever_the_function_puts_it():
    class Recorder:
        def step(self, argument):
            nonlocal latest
            self.last = latest = argument["y"] = LAST["y"] = X @ W
            history.append(self.last)
            return self

    recorder, argument, history, latest = Recorder(), {}, [], None
    assert native(recorder.step)(argument) is recorder
    for value in (recorder.last, argument["y"], *history, latest, LAST.pop("y")):
        assert_is_the_product(value)


HELPERS = """
import types

last, settings = None, types.SimpleNamespace()

def keep(y):
    global last
    last = y

class Base:
    @classmethod
    def keep(cls, y):
        Base.last = y

    @staticmethod
    def keep_globally(y):
        keep(y)

    kept = property(None, lambda self, y: keep(y))

class Singleton(type):
    instances = {}

    def __call__(cls):
        return cls.instances.setdefault(cls, super().__call__())

class Only(metaclass=Singleton):
    pass

def keep_beside(y):
    from . import trace
    trace.last = y

class Derived(Base):
    def __call__(self, y):
        type(self).history = (1, y)
"""
# Each is a statement that keeps `y`, and the expression that reads it back.
PLACES = {
    "a module's attribute": ("helpers.last = y", "helpers.last"),
    "an object in a module": ("helpers.settings.last = y", "helpers.settings.last"),
    "a helper's global": ("keep(y)", "helpers.last"),
    "a module imported inside": ("import kept.helpers as h; h.last = y", "helpers.last"),
    "a module in a package": ("kept.helpers.last = y", "helpers.last"),
    "a module in a closure": ("enclosed.last = y", "helpers.last"),
    "a relative import": ("helpers.keep_beside(y)", "kept.trace.last"),
    "a module on an object": ("instance.module.last = y", "instance.module.last"),
    "a metaclass": ("helpers.Only().last = y", "helpers.Only().last"),
    "a class": ("helpers.Base.last = y", "helpers.Derived.last"),
    "a base class": ("instance.keep(y)", "instance.last"),
    "an object's class": ("instance(y)", "instance.history[1]"),
    "the class of a data set": ("instances[7](y)", "instance.history[1]"),
    "a static method's global": ("instance.keep_globally(y)", "helpers.last"),
    "a property's global": ("instance.kept = y", "helpers.last"),
}
PROGRAM = """
import kept.helpers
from kept import helpers
from kept.helpers import keep

instance, instances = helpers.Derived(), [helpers.Derived() for _ in range(999)]
instance.module = type(kept)("trace")

def make(enclosed):
    def step(x, w):
        y = x @ w
        {}
    return step
"""


@pytest.fixture
def users_package(tmp_path, monkeypatch):
    (tmp_path / "kept").mkdir()
    (tmp_path / "kept" / "helpers.py").write_text(HELPERS)
    (tmp_path / "kept" / "trace.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in ("kept", "kept.helpers", "kept.trace"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(("keep", "read"), PLACES.values(), ids=PLACES)
@pytest.mark.usefixtures("with_and_without_leak_checks", "users_package")
def test_state_is_kept_on_classes_and_in_other_modules(keep, read):
    exec(PROGRAM.format(keep), script := {"__name__": "script"})
    native(script["make"](script["helpers"]))(X, W)
    assert_is_the_product(eval(read, script))


def test_what_no_code_names_on_a_class_is_not_searched():
    holder = type("Holder", (), {"unnamed": functools.reduce(lambda x, _: ([], x), range(3000))})
    assert_is_the_product(native(lambda _: X @ W)(holder()))


def test_a_proxy_that_is_not_bound_is_passed_over():
    class Proxy:
        @property
        def __dict__(self):
            raise RuntimeError("outside of a request")

    assert_is_the_product(native(lambda _: X @ W)(Proxy()))


def test_a_kept_trace_is_not_searched():
    def function(kept):
        product = (X + 0) @ W
        with jax.extend.core.take_current_trace() as trace:
            kept.append(trace)
        return product

    assert_is_the_product(native(function)([]))


def test_threads_keep_their_own_results_in_one_object():
    kept, all_inside = {}, threading.Barrier(4, timeout=60)

    def keep(index):
        kept[index] = X @ W + index
        all_inside.wait()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(native(keep), range(40)))
    assert_close_trees(kept, {index: X @ W + index for index in range(40)})


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
@pytest.mark.usefixtures("with_and_without_leak_checks")
def test_what_was_kept_outlives_the_function_s_error(error):
    def fail(kept):
        kept.append(product := X @ W)
        raise error(product.shape)

    with pytest.raises(error):
        native(fail)(kept := [])
    assert_is_the_product(*kept)


def test_and_a_refusal_of_ours():
    refused = accelerate(lambda kept: kept.append(X @ W), implementation="hopper")
    with pytest.raises(ValueError, match="hopper"):
        refused(kept := [])
    assert_is_the_product(*kept)


def test_what_is_not_computed_comes_back_as_it_is():
    given = [X, np.ones(2)]
    returned, one = native(lambda given: (given, jnp.asarray(1.0)))(given)
    assert returned is given and returned[0] is X
    assert isinstance(one, jax.Array) and one.weak_type


@pytest.fixture
def make_model(nnx):
    class Model(nnx.Module):
        def __init__(self):
            rngs = nnx.Rngs(0)
            self.encode, self.decode = (nnx.Linear(8, 8, rngs=rngs) for _ in range(2))
            self.decode.kernel = self.encode.kernel
            self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
            self.calls = 0

        def __call__(self, x):
            hidden = self.dropout(self.norm(self.encode(x)))
            self.hidden = nnx.Intermediate(hidden)
            return self.decode(hidden)

        def counted(self, x):
            self.calls += 1
            return self(x)

    return Model


def train(nnx, model, x):
    loss, gradients = nnx.value_and_grad(lambda model: (model(x) ** 3).sum())(model)
    nnx.update(model, jax.tree.map(lambda p, g: p - g / 99, nnx.state(model, nnx.Param), gradients))
    return loss


def evaluate(model):
    model.eval()
    return model(X)


def swap_layers(model):
    model.encode, model.decode = model.decode, model.encode
    del model.dropout
    model.encode.bias[...] = (X @ W)[0]


def on_an_object(model):
    trainer = types.SimpleNamespace(model=model)
    return functools.partial(lambda trainer: trainer.model(X), trainer)


# Each gives a function of the model, and its arguments.
USES = {
    "argument": lambda nnx, model: (lambda model, x: model(x), model, X),
    "module": lambda nnx, model: (model, X),
    "bound method": lambda nnx, model: (model.counted, X),
    "closure": lambda nnx, model: (lambda x: model(x), X),
    "on an object": lambda nnx, model: (on_an_object(model),),
    "twice": lambda nnx, model: (lambda a, b: a(X) + b["inner"](X), model, {"inner": model.norm}),
    "training": lambda nnx, model: (functools.partial(train, nnx), model, X),
    "eval": lambda nnx, model: (evaluate, model),
    "pop": lambda nnx, model: (lambda model: (model(X), nnx.pop(model, nnx.Intermediate)), model),
    "nnx.jit": lambda nnx, model: (nnx.jit(lambda model: model(X)), model),
    "around nnx.jit": lambda nnx, model: (lambda model: nnx.jit(evaluate)(model), model),
    "nested": lambda nnx, model: (model.counted, X),
}


def state_of(nnx, model):
    state = nnx.state(model, nnx.Not(nnx.RngKey))
    return jax.tree.leaves(state), nnx.graphdef(model)


@pytest.mark.parametrize("name", USES)
def test_a_module_changes_as_without_the_wrapper(nnx, make_model, name):
    def used(wrap):
        model = make_model()
        variable = model.encode.kernel
        function, *arguments = USES[name](nnx, model)
        results = [wrap(function)(*arguments) for _ in range(2)]
        assert model.encode.kernel is model.decode.kernel is variable
        model(X)  # which still may change it
        return jax.tree.leaves(results), *state_of(nnx, model)

    wrap = (lambda f: native(native(f))) if name == "nested" else native
    (*ours, structure), (*theirs, expected) = used(wrap), used(lambda function: function)
    assert_close_trees(ours, theirs, 1e-4)
    assert structure == expected


def test_inside_nnx_jit(nnx, make_model):
    def trained(wrap):
        model, step = make_model(), nnx.jit(wrap(functools.partial(train, nnx)))
        return [step(model, X) for _ in range(2)], state_of(nnx, model)[0]

    assert_close_trees(trained(native), trained(lambda function: function), 1e-4)


@pytest.mark.usefixtures("with_and_without_leak_checks")
def test_the_graph_is_rearranged_in_place(make_model):
    model = make_model()
    encode, decode = model.encode, model.decode
    native(swap_layers)(model)
    assert model.encode is decode and model.decode is encode and not hasattr(model, "dropout")
    assert_close_trees(decode.bias[...], (X @ W)[0])


@pytest.mark.usefixtures("with_and_without_leak_checks")
def test_modules_that_are_made_inside(nnx, make_model):
    given = make_model()
    made, holder = native(lambda given: (make_model(), Frozen(nnx.Sequential(given))))(given)
    assert made.decode.kernel is made.encode.kernel and holder.value.layers[0] is given
    assert_close_trees(made(X), given(X))


def test_a_module_gains_a_cache(nnx):
    attention = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
    native(lambda module: module.init_cache((1, 5, 8)))(attention)
    native(attention)(X[None, :1])
    assert attention.cache_index[...] == 1


def test_a_module_from_outside_a_jit_is_only_read(nnx, make_model):
    linear = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
    assert_close_trees(jax.jit(native(linear))(X), linear(X))
    with pytest.raises(Exception, match="different trace level"):
        jax.jit(native(make_model()))(X)


def test_an_error_leaves_the_module_as_far_as_it_got(nnx, make_model):
    ours, theirs = make_model(), make_model()
    with pytest.raises(ZeroDivisionError):
        native(lambda: ours(X) + 1 // 0)()
    theirs(X)
    assert_close_trees(*((model(X), state_of(nnx, model)[0]) for model in (ours, theirs)), 1e-4)


def test_layers_in_a_dict_keep_their_order(nnx):
    rngs, names = nnx.Rngs(0), ["stem", "body", "head"]
    layers = nnx.Dict({name: nnx.BatchNorm(8, rngs=rngs) for name in names})
    layers["body"] = nnx.Linear(8, 8, rngs=rngs)

    def through(layers):
        return functools.reduce(lambda x, layer: layer(x), layers.values(), X)

    assert_close_trees(native(through)(layers), through(layers), 1e-4)
    assert list(layers) == names


def test_the_function_gets_the_very_module(nnx, make_model):
    model = make_model()
    model.step, by_module = model.counted, {model: 2}

    def step(given):
        given.encode.kernel.set_metadata(tag="seen")
        return given.step(X) * by_module[given]

    assert_close_trees(native(step)(model), make_model()(X) * 2, 1e-4)
    assert model.calls == 1 and model.encode.kernel.get_metadata("tag") == "seen"


def test_threads_share_a_module(nnx):
    totals = nnx.List(nnx.Variable(jnp.zeros_like(X)) for _ in range(4))
    all_inside = threading.Barrier(4, timeout=60)

    def add_to_own(index):
        all_inside.wait()
        totals[index][...] += X @ W * index

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(native(add_to_own), range(4)))
    assert_close_trees([total[...] for total in totals], [X @ W * index for index in range(4)])
    with pytest.raises(Exception, match="different trace level"):
        jax.jit(lambda: totals[0].set_value(X))()
