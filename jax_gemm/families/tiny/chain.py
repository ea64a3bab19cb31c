"""A chain of small products as one launch of `tiny`: see ffi/kernels/tiny_chain.cuh."""

import collections
from collections.abc import Iterable

from jax_gemm.families.parts.epilogue_source import result_source
from jax_gemm.families.parts.estimates import Work
from jax_gemm.families.parts.source import Fields, configured
from jax_gemm.families.tiny import chain_slots
from jax_gemm.families.tiny.chain_blocking import ChainBlocking, formula_instructions, ranked
from jax_gemm.families.tiny.cost import Tiling
from jax_gemm.families.tiny.loads import moving_loads, multiplying_loads
from jax_gemm.families.tiny.runs import axes_type
from jax_gemm.model import chain_products
from jax_gemm.model.chain import Chain, Stage
from jax_gemm.model.device import Device
from jax_gemm.model.elements import STORED
from jax_gemm.model.integers import ceil_div
from jax_gemm.model.plan import MAX_BLOCKS, Kernel, Launch, Plan, Pointers, Words

_DOUBT = 1.1  # the rates are those of single products, whose blocks wait at fewer barriers


def refusal(chain: Chain, device: Device) -> str | None:
    sizes = [run.bytes_held(1) for run in chain_slots.runs_of(chain)]
    if max(x.stop for x in chain_slots.placed(chain.lifetimes, sizes)) > device.shared_bytes:
        return f"its matrices do not fit in the shared memory of {device.name}"
    return "its batch is larger than a grid" if chain.members > MAX_BLOCKS else None


def work(chain: Chain) -> list[Work]:
    runs, arrays = chain_slots.runs_of(chain), (*chain.operands, *chain.results)
    loads = collections.Counter(moving_loads([runs[x.slot] for x in arrays], chain.members))
    loads.update({"bytes": chain.moved_bytes})
    for stage in chain.stages:
        if stage.factors:
            one = chain_products.of_one_member(chain, stage)
            loads.update(multiplying_loads(one, chain.members))
        outputs = chain.members * chain.slots[stage.target].elements
        # An instruction takes about as long as a multiplication does.
        loads.update({"outputs": outputs, "products": outputs * formula_instructions(stage)})
    return [Work("tiny", loads, doubt=_DOUBT)]


def plan(chain: Chain, device: Device, blocking: ChainBlocking) -> Plan:
    arrangement = ranked(chain, device)[blocking]
    called = [*(chain.operands[x] for x in chain.passed), *chain.results]
    buffers = {array.slot: position for position, array in enumerate(called)}
    slots: Fields = {
        f"Slot{number}": {
            **run.config(arrangement.places[number].start),
            "Stored": STORED[chain.slots[number].dtype].kernel_type,
            "kBuffer": buffers.get(number, -1),
        }
        for number, run in enumerate(arrangement.runs)
    }
    stages: Fields = {
        f"Stage{number}": {
            **_formula_config(stage, number),
            **(_product_config(chain, stage, tiling, blocking) if tiling else {}),
        }
        for number, (stage, tiling) in enumerate(
            zip(chain.stages, arrangement.tilings, strict=True)
        )
    }
    config: Fields = {
        "kThreads": blocking.threads,
        "kResidentBlocks": arrangement.resident_blocks,
        "kMatrices": blocking.matrices,
        "kBuffers": len(called),
        **slots,
        **stages,
        "Operands": _type_list(f"Slot{x.slot}" for x in chain.operands),
        "Stages": _type_list(stages),
    }
    formulas = (
        result_source(x.formula, x.formula.results[0], at) for at, x in enumerate(chain.stages)
    )
    launch = Launch(
        Kernel(configured("tiny_chain.cuh", config, "\n".join(formulas)), device.architecture),
        device.compiled_for,
        (Pointers(tuple(range(len(called)))), Words((chain.members,))),
        blocks=ceil_div(chain.members, blocking.matrices),
        threads=blocking.threads,
        shared_bytes=arrangement.shared_bytes,
    )
    return Plan(launch, f"{_description(chain)}; {blocking.matrices} matrices a block")


def _type_list(names: Iterable[str]) -> str:
    return f"TypeList<{', '.join(names)}>"


def _formula_config(stage: Stage, number: int) -> Fields:
    reads: Fields = {
        f"Read{at}": {"Slot": f"Slot{slot}", "Walk": axes_type(stage.formula.operands[at].walk)}
        for at, slot in enumerate(stage.sources)
    }
    return {
        "Target": f"Slot{stage.target}",
        "Formula": f"Result<{number}>",
        **reads,
        "Reads": _type_list(reads),
        "kTerms": stage.terms,
        "kMultiplies": bool(stage.factors),
    }


def _product_config(chain: Chain, stage: Stage, tiling: Tiling, blocking: ChainBlocking) -> Fields:
    return {
        **{
            name: {"Slot": f"Slot{x.slot}", "kKMajor": x.k_major, "kConjugated": x.conjugated}
            for name, x in zip("AB", stage.factors, strict=True)
        },
        **dict(zip(("kM", "kN", "kK"), chain.sizes(stage), strict=True)),
        "In": "A::Slot::Stored",
        "Out": "Target::Stored",
        "kThreads": blocking.threads,
        "kTensorCores": tiling.tensor_cores,
        "Tiles": tiling.tiles,
    }


def _description(chain: Chain) -> str:
    steps = []
    for stage in chain.stages:
        formula = stage.formula
        varying = (
            x
            for x in formula.work
            if any(formula.steps[y].operation != "constant" for y in x.inputs)
        )
        steps += [x.operation for x in varying] + ["sum"] * (stage.terms > 1)
    count = len(chain.products)
    with_steps = f" with {', '.join(dict.fromkeys(steps))}" if steps else ""
    return f"a chain of {count} product{'s' * (count > 1)}{with_steps}"
