"""Runs XLA's real GPU compiler, which needs JAX's CUDA plugin but no GPU, and reads its output."""

import functools
import importlib.util
import json
import re
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import pytest
from jax.experimental import topologies

needs_the_plugin = pytest.mark.skipif(
    importlib.util.find_spec("jax_cuda13_plugin") is None, reason="needs JAX's CUDA plugin"
)


@functools.cache
def h100s(count=1):
    card = Path(__file__).with_name("h100.txtpb").read_text()
    options = {"target_config": card, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc("h100", "cuda", **options).devices


class Instruction(NamedTuple):
    name: str
    shape: str
    opcode: str
    operands: list[str]
    attributes: str

    @property
    def is_ours(self):
        return 'custom_call_target="jax_gemm_' in self.attributes


def compiled_for_h100(function, *operands, **options):
    one = jax.sharding.make_single_device_sharding(h100s()[0])
    placed = jax.tree.map(lambda x: x.update(sharding=x.sharding or one), operands)
    return jax.jit(function, **options).lower(*placed).compile()


class Compiled:
    def __init__(self, function, *operands, **options):
        self.program = compiled = compiled_for_h100(function, *operands, **options)
        self.temporary_bytes = compiled.memory_analysis().temp_size_in_bytes
        self.computations = {
            name: {x.name: x for x in map(_instruction, re.findall(r"^  .*", body, re.M))}
            for name, body in re.findall(
                r"^(?:ENTRY )?%(\S+) [^\n]*\{\n(.*?)^\}", compiled.as_text(), re.M | re.S
            )
        }
        assert any(x.is_ours for body in self.computations.values() for x in body.values())

    def _fusions(self):
        """Those that XLA made of one of our calls and its slices."""
        for name, body in self.computations.items():
            if name.startswith("dynamic-slice-fusion") and any(x.is_ours for x in body.values()):
                yield body

    def in_place(self):
        """The slices that our calls read or write with no copy."""
        opcodes = (x.opcode for body in self._fusions() for x in body.values())
        return sorted(opcode for opcode in opcodes if opcode.endswith("slice"))

    def copied(self):
        """The shapes of the slices that are copied for our calls."""
        shapes = []
        for body in self.computations.values():
            made = (x for x in body.values() if x.is_ours or "dynamic-slice-fusion" in x.attributes)
            for source in (_source(body, name) for call in made for name in call.operands):
                if source.opcode.startswith("fusion") and "kind=kCustom" not in source.attributes:
                    shapes += [source.shape.partition("{")[0]] * ("slice" in source.name)
        return shapes

    def hazards(self):
        return sorted({hazard for body in self._fusions() for hazard in _hazards(body)})


def _instruction(line):
    parts = re.match(r"\s*(?:ROOT )?%(\S+) = (.+?) ([\w-]+)\((.*?)\)((?:, |$).*)", line)
    name, shape, opcode, operands, attributes = parts.groups()
    return Instruction(name, shape, opcode, re.findall(r"%([\w.-]+)", operands), attributes)


def _source(body, name):
    while body[name].opcode in ("bitcast", "get-tuple-element"):
        name = body[name].operands[0]
    return body[name]


def _byte_offsets(body, part):
    if part.opcode != "slice":
        config = json.loads(part.attributes.partition("backend_config=")[2])
        return [
            int(config["dynamic_slice_config"].get(x, 0)) for x in ("byte_offset", "byte_stride")
        ]
    bits, sizes, order = re.match(
        r"\D+(\d*)\[(.*)\]\{([\d,]*)", body[part.operands[0]].shape
    ).groups()
    sizes, order = json.loads(f"[{sizes}]"), json.loads(f"[{order}]")[::-1]
    starts = list(map(int, re.findall(r"\[(\d+):", part.attributes.partition("}")[0])))
    offset = np.ravel_multi_index([starts[x] for x in order], [sizes[x] for x in order])
    return [int(offset) * int(bits or 8) // 8]


def _hazards(body):
    uses = [name for x in body.values() for name in x.operands]
    updates = [x for x in body.values() if x.opcode == "dynamic-update-slice"]
    for x in body.values():
        if x.opcode.endswith("slice") and any(offset % 16 for offset in _byte_offsets(body, x)):
            yield "unaligned"
        if x in updates and uses.count(x.operands[0]) > 1:
            yield "overlaid"
        if aliased := re.search(r"output_to_operand_aliasing=\{\{\d*\}: \((\d+)", x.attributes):
            addend = body[x.operands[int(aliased[1])]]
            if addend.opcode == "parameter" and not updates and uses.count(addend.name) > 1:
                yield "overlaid"
