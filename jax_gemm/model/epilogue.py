"""An epilogue: the elementwise steps that a kernel takes on its sums before it stores them."""

import functools
import struct
from typing import NamedTuple

from jax_gemm.model.elements import FP8_RESULTS, REAL_PARTS, STORED, is_exact

MAX_STEPS = 96
MAX_RESULTS = 3
_MAX_OPERANDS = 12
# A kernel repeats the steps for each of a thread's sums. Past these, the time to compile it soars.
_MAX_INSTRUCTIONS = 160
_MAX_BRANCHES = 4


class Operation(NamedTuple):
    kinds: str  # its last input may be "f"loat, "c"omplex, "b"ool or "i"nteger
    code: str  # C++, with the help of ffi/kernels/common/elementwise.cuh
    cost: int = 1  # roughly, in instructions
    jumps: bool = False  # it is discontinuous, so its inputs are first rounded to their own types
    branches: int = 0  # its branches to slow paths, weighted by the compile time that they add


def _library(cost: int, *names: str, branches: int = 0) -> dict[str, Operation]:
    return {name: Operation("f", f"{name}({{0}})", cost, branches=branches) for name in names}


_COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}

# Each key is the name of the matching `lax` function, where there is one.
OPERATIONS = {
    "add": Operation("fc", "{0} + {1}"),
    "sub": Operation("fc", "{0} - {1}"),
    "mul": Operation("fc", "{0} * {1}"),
    "neg": Operation("fc", "-{0}"),
    "div": Operation("f", "quotient({0}, {1})", 6),
    "max": Operation("f", "larger({0}, {1})"),
    "min": Operation("f", "smaller({0}, {1})"),
    "abs": Operation("f", "fabs({0})"),
    "sign": Operation("f", "sign({0})", 3),
    "sqrt": Operation("f", "square_root({0})", 8),
    **_library(8, "exp", "exp2", "rsqrt"),
    **_library(16, "tanh", "logistic"),
    **_library(24, "log", "expm1", "erf", "cbrt", "asin", "acos", "atan", "sinh", "cosh"),
    **_library(24, "log1p", branches=1),
    **_library(48, "erfc"),
    **_library(48, "asinh", "acosh", "atanh", branches=1),
    **_library(96, "sin", "cos", "tan", branches=2),
    "pow": Operation("f", "pow({0}, {1})", 96, branches=2),
    "atan2": Operation("f", "atan2({0}, {1})", 96, branches=4),
    "rem": Operation("f", "fmod({0}, {1})", 96, jumps=True, branches=4),
    "floor": Operation("f", "floor({0})", 4, jumps=True),
    "ceil": Operation("f", "ceil({0})", 4, jumps=True),
    "round": Operation("f", "round({0})", 6, jumps=True),
    "round_to_even": Operation("f", "rint({0})", 4, jumps=True),
    "is_finite": Operation("f", "isfinite({0})", 2, jumps=True),
    **{name: Operation("f", f"{{0}} {x} {{1}}", 2, jumps=True) for name, x in _COMPARISONS.items()},
    "bitwise_and": Operation("b", "{0} & {1}"),
    "bitwise_or": Operation("b", "{0} | {1}"),
    "bitwise_xor": Operation("b", "{0} ^ {1}"),
    "bitwise_not": Operation("b", "!{0}"),
    "select": Operation("fcb", "{0} ? {1} : {2}"),
    "real": Operation("c", "{0}.re", 0),
    "imag": Operation("c", "{0}.im", 0),
    "conj": Operation("c", "conjugate_if<true>({0})"),
    "complex": Operation("f", "{{{0}, {1}}}", 0),
    "convert": Operation("fcbi", "converted<{value}, {stored}>({0})"),
    "add_term": Operation("fci", "add_term({0}, {1}, {2})", 2),
}

# XLA can fold these operations into its own product, as alpha, beta, a bias or a ReLU.
FOLDED_BY_XLA = {"add", "sub", "neg", "mul", "div", "max", "convert"}

# The hardware's approximations, where they err by less than the type rounds off.
_ROUGH_16_BITS = {
    "exp": Operation("f", "__expf({0})", 4),
    "logistic": Operation("f", "rough_logistic({0})", 7),
    # Near 0 the logarithm of 1 + x would have no digits left, so a series takes over.
    "log1p": Operation(
        "f", "fabs({0}) < 0.0625f ? {0} * (1 - {0} * (0.5f - {0} * 0.33333f)) : __logf(1 + {0})", 9
    ),
}
# With nothing to store, a kernel's time is that of its instructions.
_QUICK_EXP = Operation("f", "quick_exp({0})", 3)
SIGNED_WORDS = ("int32", "int64")
# In C++ only unsigned arithmetic wraps around.
_WRAPPING = {
    name: Operation("i", f"static_cast<{{value}}>(u64({{0}}) {sign} u64({{1}}))")
    for name, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))
}
# What an epilogue that reduces may also do with those types, as for masks and counts.
ON_SIGNED_WORDS = {*_WRAPPING, *_COMPARISONS, "select"}
_BY_TYPE = {
    "float16": _ROUGH_16_BITS,
    "bfloat16": {**_ROUGH_16_BITS, "tanh": Operation("f", "rough_tanh({0})", 4)},
    **dict.fromkeys(SIGNED_WORDS, _WRAPPING),
    # This is always a last step, and storing it rounds it.
    **{x: {"convert": Operation("f", "{0}", 12)} for x in FP8_RESULTS},
}


def kind_of(dtype: str) -> str:
    return "b" if dtype == "bool" else "i" if is_exact(dtype) else "fc"[dtype in REAL_PARTS]


class Step(NamedTuple):
    operation: str  # a key of OPERATIONS, or "product", "operand" or "constant"
    dtype: str
    inputs: tuple[int, ...] = ()  # earlier steps
    number: int = 0  # which product or operand, or a real constant's bits as a float64

    @property
    def value(self) -> float:
        """The value of a "constant" step."""
        return float(struct.unpack("d", struct.pack("Q", self.number))[0])


def bits_of(value: float) -> int:
    """The bits of a float64. Unlike floats, they tell -0 from 0, and make a NaN equal itself."""
    return int(struct.unpack("Q", struct.pack("d", value))[0])


class Broadcast(NamedTuple):
    """An array that is broadcast to the result."""

    dtype: str
    # (size, stride) pairs, outermost first, that map an offset in the result to one in this array.
    walk: tuple[tuple[int, int], ...] = ()

    @property
    def is_scalar(self) -> bool:
        return not any(stride for _, stride in self.walk)

    @property
    def is_whole(self) -> bool:
        return len(self.walk) == 1 and not self.is_scalar

    def is_row_of(self, columns: int) -> bool:
        """Whether it is the same for each row of so many columns."""
        return self.walk[1:] == ((columns, 1),) and not self.walk[0][1]


class Reducer(NamedTuple):
    members: int  # of its state, each as wide as a term
    cost: int  # in instructions for each term


# As in ffi/kernels/common/reducers.cuh. The state of "logsumexp" is a row's largest term, and the
# sum of the exponentials of its terms less that one.
REDUCERS = {
    **dict.fromkeys(("sum", "max", "min"), Reducer(1, 1)),
    **dict.fromkeys(("argmax", "argmin"), Reducer(2, 4)),
    "logsumexp": Reducer(2, 8),
}
MAX_WEIGHTED_SUMS = 16  # the columns of a second product, each with an operand and a reducer


class Epilogue(NamedTuple):
    steps: tuple[Step, ...]
    operands: tuple[Broadcast, ...]
    results: tuple[int, ...]  # the steps that are stored, each laid out as the product would be
    in_place: bool = False  # the only result takes the addend's buffer
    reducers: tuple[str, ...] = ()  # if any, one for each result, which is not stored but reduced
    row_length: int = 0  # the neighbours that are reduced together

    @property
    def addend(self) -> int | None:
        """The first operand with the type and the layout of the first result."""
        if self.reducers:
            return None
        alike = (x.is_whole and x.dtype == self.result_dtypes[0] for x in self.operands)
        return next((number for number, is_alike in enumerate(alike) if is_alike), None)

    @property
    def is_gated(self) -> bool:
        """Whether it takes a second product, of the same a and another b."""
        return any(step.operation == "product" and step.number for step in self.steps)

    @property
    def joins_products(self) -> bool:
        """Whether some result depends on both products of a gated pair."""
        needs = ([self.steps[at].operation for at in self.needed_by(x)] for x in self.results)
        return any(operations.count("product") > 1 for operations in needs)

    @property
    def result_dtypes(self) -> list[str]:
        return [self.steps[result].dtype for result in self.results]

    @property
    def work(self) -> list[Step]:
        return [step for step in self.steps if step.operation in OPERATIONS]

    def definition(self, step: Step) -> Operation:
        if self.reducers and (step.operation, step.dtype) == ("exp", "float32"):
            return _QUICK_EXP
        return _BY_TYPE.get(step.dtype, {}).get(step.operation) or OPERATIONS[step.operation]

    def needed_by(self, result: int) -> list[int]:
        needed = {result}
        for number in range(result, -1, -1):
            needed.update(self.steps[number].inputs if number in needed else ())
        return sorted(needed)

    @property
    def state_bytes(self) -> int:
        """Of all the reducers of one row."""
        each = zip(self.reducers, self.result_dtypes, strict=False)
        return sum(REDUCERS[name].members * STORED[dtype].bytes for name, dtype in each)

    @property
    def _steps_run(self) -> list[Step]:
        """For one element of each result. A step that two need is run twice if they are stored."""
        numbers = [number for x in self.results for number in self.needed_by(x)]
        return [self.steps[x] for x in (dict.fromkeys(numbers) if self.reducers else numbers)]

    @property
    def _steps_taken(self) -> list[Step]:
        return [step for step in self._steps_run if step.operation in OPERATIONS]

    @property
    def costs(self) -> list[int]:
        """The cost, in instructions, of each step that is run for one element."""
        steps = [(self.definition(x).cost, x.dtype) for x in self._steps_taken]
        steps += zip((REDUCERS[x].cost for x in self.reducers), self.result_dtypes, strict=False)
        return [cost * (4 if STORED[dtype].bytes > 4 else 1) for cost, dtype in steps]

    @property
    def cost(self) -> int:
        return _cost(self)

    @property
    def whole_loads(self) -> int:
        """The loads from full-sized operands for one element."""
        loads = (x.number for x in self._steps_run if x.operation == "operand")
        return sum(self.operands[number].is_whole for number in loads)

    @property
    def is_within_budget(self) -> bool:
        taken = [*map(self.definition, self._steps_taken)]
        return (
            len(self.steps) <= MAX_STEPS
            and len(self.operands) <= _MAX_OPERANDS + MAX_WEIGHTED_SUMS * bool(self.reducers)
            and len(self.reducers) <= MAX_RESULTS + MAX_WEIGHTED_SUMS
            and sum(x.cost for x in taken) <= _MAX_INSTRUCTIONS
            and sum(x.branches for x in taken) <= _MAX_BRANCHES
        )


@functools.lru_cache(maxsize=16)
def _cost(epilogue: Epilogue) -> int:
    """Cached, since every tiling that is scored asks for it."""
    return sum(epilogue.costs)


def bare_epilogue(dtype: str) -> Epilogue:
    """The epilogue that stores the product as it is."""
    return Epilogue((Step("product", dtype),), (), (0,))


def scaling_epilogue(dtype: str, outputs: int, has_addend: bool, in_place: bool) -> Epilogue:
    """gemm's scaling, into `dtype`, as an epilogue. Its operands are alpha, beta and any addend."""
    wide = "float32" if STORED[dtype].bytes < 4 else dtype
    if is_exact(dtype):  # unsigned arithmetic wraps around
        wide = "uint64" if STORED[dtype].bytes == 8 else "uint32"
    operands = [Broadcast(wide), Broadcast(wide)]
    steps = [
        Step("operand", wide, number=0),
        Step("product", wide),
        Step("constant", wide),
        Step("add_term", wide, (0, 1, 2)),
    ]
    if has_addend:
        operands.append(Broadcast(dtype, ((outputs, 1),)))
        steps += [
            Step("operand", wide, number=1),
            Step("operand", dtype, number=2),
            Step("convert", wide, (5,)),
            Step("add_term", wide, (4, 6, 3)),
        ]
    steps.append(Step("convert", dtype, (len(steps) - 1,)))
    return Epilogue(tuple(steps), tuple(operands), (len(steps) - 1,), in_place)
