"""Writes the few lines that specialise a kernel header. Only our own constants go into them."""

from collections.abc import Mapping
from typing import TypeAlias

from jax_gemm.families.parts.epilogue_source import epilogue_config, epilogue_source
from jax_gemm.model.elements import STORED
from jax_gemm.model.problem import Problem

# A number is a constant, a string names a type, and a mapping is a nested struct.
Fields: TypeAlias = Mapping[str, "int | str | Fields"]


def _struct(name: str, fields: Fields) -> str:
    members = []
    for field, value in fields.items():
        if isinstance(value, str):
            members.append(f"using {field} = {value};")
        elif isinstance(value, int):
            kind = "bool" if isinstance(value, bool) else "int"
            members.append(f"static constexpr {kind} {field} = {str(value).lower()};")
        else:
            members.append(_struct(field, value))
    return "\n".join([f"struct {name} {{", *members, "};"])


def kernel_source(header: str, problem: Problem, config: Fields, preamble: str = "") -> str:
    """`header`, configured with `config`, the problem's types, and what kind it is."""
    common: Fields = {
        "In": STORED[problem.dtype].kernel_type,
        "Out": STORED[problem.out_dtype].kernel_type,
        "kGram": problem.gram,
        "kScaled": bool(problem.scaling),
        "kHasAddend": bool(problem.scaling and problem.scaling.has_addend),
        "kIndexed": bool(problem.indexing),
        "kSumsPairs": problem.sums_pairs,
        "kGroupsRows": problem.groups_rows,
        "kSumsGroups": problem.sums_groups,
        "kGathersA": problem.gathers("a"),
        "kGathersB": problem.gathers("b"),
        "kPermutesRows": problem.permutes,
        "kBatchInvariant": problem.batch_invariant,
        **epilogue_config(problem),
    }
    return configured(header, {**common, **config}, f"{preamble}\n{epilogue_source(problem)}")


def configured(header: str, config: Fields, preamble: str = "") -> str:
    """`header`, after a Config struct that holds `config`."""
    return "\n".join(
        [
            '#include "common/elementwise.cuh"',
            "namespace jax_gemm {",
            preamble,
            _struct("Config", config),
            "}",
            f'#include "{header}"',
            "",
        ]
    )
