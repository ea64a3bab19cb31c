"""Writes an epilogue as device code: see ffi/kernels/common/epilogue.cuh.

Only our own tables and numbers go into it.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence

from jax_gemm.model.elements import FP8_RESULTS, HALF_FLOATS, STORED
from jax_gemm.model.epilogue import Broadcast, Epilogue, Step
from jax_gemm.model.problem import Problem

_VALUE_TYPES = {
    "bool": "bool",
    "int16": "short",
    "int32": "int",
    "int64": "i64",
    **dict.fromkeys((*HALF_FLOATS, *FP8_RESULTS), "float"),
}


def epilogue_source(problem: Problem) -> str:
    epilogue = problem.last_steps
    if epilogue is None:
        stored = STORED[problem.out_dtype].kernel_type
        return f"template <> struct Result<0> : PlainResult<{stored}> {{}};"
    operands = (_operand(problem, *pair) for pair in enumerate(epilogue.operands))
    stored_results = (result_source(epilogue, x, at) for at, x in enumerate(epilogue.results))
    return "\n".join(
        [*operands, *(_reduced_results(epilogue) if epilogue.reducers else stored_results)]
    )


def epilogue_config(problem: Problem) -> dict[str, int]:
    epilogue = problem.last_steps
    addend = epilogue.addend if epilogue else None
    return {
        "kOperands": len(epilogue.operands) if epilogue else 0,
        "kResults": len(problem.result_dtypes),
        "kAddend": -1 if addend is None else addend,
        "kGated": problem.is_gated,
        "kHalvesB": problem.pairing == "halves",
        "kInterleavesGate": problem.pairing == "interleaved",
        "kScalesRows": problem.scales_rows,
        "kReduces": problem.reduces,
        "kHoldsOperands": False,
    }


def _operand(problem: Problem, number: int, operand: Broadcast) -> str:
    walk = [] if operand.is_scalar else [(0, operand.walk[0][1]), *operand.walk[1:]]
    is_row = operand.is_row_of(problem.n.size)
    return f"""template <> struct Operand<{number}> {{
  using Stored = {STORED[operand.dtype].kernel_type};
  using Offset = {"u32" if problem.outputs < 2**32 else "u64"};
  using Walk = Axes<{", ".join(f"{size}, {stride}" for size, stride in reversed(walk))}>;
  static constexpr bool kScalar = {int(not walk)}, kRow = {int(is_row)};
  static constexpr int kColumnStride = {walk[-1][1] if walk else 0};
}};"""


def result_source(epilogue: Epilogue, last: int, number: int) -> str:
    """`Result<number>`, which computes the step `last`."""
    stored = STORED[epilogue.steps[last].dtype].kernel_type
    return f"""template <> struct Result<{number}> {{
  using Stored = {stored};
{_function("SumOf<Stored>", _lines(epilogue, [last]), f"v{last}")}
}};"""


def _reduced_results(epilogue: Epilogue) -> Iterator[str]:
    # Unsigned sums wrap around.
    each = zip(epilogue.reducers, epilogue.result_dtypes, strict=True)
    types = [STORED[x].kernel_type if name == "sum" else _value_type(x) for name, x in each]
    members = " ".join(f"{x} term{number};" for number, x in enumerate(types))
    values = ", ".join(f"{x}(v{at})" for x, at in zip(types, epilogue.results, strict=True))
    function = _function("Terms", _lines(epilogue, epilogue.results), f"{{{values}}}")
    yield f"struct Terms {{\n  {members}\n{function}\n}};"
    for number, (name, term) in enumerate(zip(epilogue.reducers, types, strict=True)):
        yield f"""template <> struct Result<{number}> : PlainResult<{term}> {{
  using Term = {term};
  static constexpr Reducing kHow = Reducing::k{name.capitalize()};
  static Term& in(Terms& terms) {{ return terms.term{number}; }}
}};"""


def _function(returned: str, lines: Iterable[str], value: str) -> str:
    body = "\n".join(lines)
    return f"""  template <class Sum, class Read>
  static __forceinline__ {returned} of(Sum product0, Sum product1, const Read& read) {{
{body}
    return {value};
  }}"""


def _lines(epilogue: Epilogue, results: Sequence[int]) -> Iterator[str]:
    for at in sorted({at for result in results for at in epilogue.needed_by(result)}):
        step = epilogue.steps[at]
        code = _expression(epilogue, step)
        if at in results and step.operation == "convert" and step.dtype in HALF_FLOATS:
            code = f"converted<float, float>(v{step.inputs[0]})"  # storing it rounds it
        yield f"    const {_value_type(step.dtype)} v{at} = {code};"


def _value_type(dtype: str) -> str:
    return _VALUE_TYPES.get(dtype, STORED[dtype].kernel_type)


def _expression(epilogue: Epilogue, step: Step) -> str:
    value = _value_type(step.dtype)
    if step.operation == "product":
        return f"converted<{value}, {value}>(product{step.number:d})"
    if step.operation == "operand":
        return f"static_cast<{value}>(widen(read(Number<{step.number:d}>{{}})))"
    if step.operation == "constant":
        if epilogue.reducers and value == "float" and abs(step.value) == 2:
            return f"unseen({_constant(value, step)})"
        return _constant(value, step)
    inputs = [f"v{number}" for number in step.inputs]
    definition = epilogue.definition(step)
    if definition.jumps or (step.operation, step.dtype) == ("convert", "bool"):
        types = (STORED[epilogue.steps[number].dtype].kernel_type for number in step.inputs)
        inputs = [f"rounded_to<{x}>({name})" for x, name in zip(types, inputs, strict=True)]
    return definition.code.format(*inputs, value=value, stored=STORED[step.dtype].kernel_type)


def _constant(value: str, step: Step) -> str:
    if step.number == 0:
        return "{}"
    if value == "float":
        return f"__uint_as_float({struct.unpack('I', struct.pack('f', step.value))[0]:#x}u)"
    return f"static_cast<{value}>(__longlong_as_double({step.number:#x}ull))"
