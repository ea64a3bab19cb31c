"""Has a product of a chain apply the formula that alone reads it, which spares a stage."""

import dataclasses

from jax_gemm.model.chain import Chain, Stage
from jax_gemm.model.elements import FLOATS
from jax_gemm.model.epilogue import Step

_MOST_INSTRUCTIONS = 24  # a product repeats its formula for each of a thread's sums


def with_formulas_merged(chain: Chain) -> Chain:
    for product in chain.products:
        readers = [x for x in chain.stages if product.target in x.reads]
        is_stored = any(x.slot == product.target for x in chain.results)
        if len(readers) == 1 and not is_stored and (merged := _merged(chain, product, *readers)):
            stages = (merged if x is readers[0] else x for x in chain.stages if x is not product)
            chain = dataclasses.replace(chain, stages=tuple(stages))
    return _without_unused_slots(chain)


def _merged(chain: Chain, product: Stage, reader: Stage) -> Stage | None:
    formula, target = reader.formula, chain.slots[reader.target]
    is_simple = not reader.factors and reader.terms == 1 and formula.cost <= _MOST_INSTRUCTIONS
    if not is_simple or target.dtype not in FLOATS or reader.sources.count(product.target) > 1:
        return None
    number, (m, n, _) = reader.sources.index(product.target), chain.sizes(product)
    lies = (target.lines, target.length, formula.operands[number].walk)
    if lies == (m, n, ((m * n, 1),) if m * n > 1 else ()):
        factors = product.factors
    elif lies == (n, m, ((n, 1), (m, n))):
        factors = product.factors[::-1]
    else:
        return None

    def renumbered(step: Step) -> Step:
        if step.operation != "operand" or step.number < number:
            return step
        is_product = step.number == number
        return Step("product", step.dtype) if is_product else step._replace(number=step.number - 1)

    formula = formula._replace(
        steps=tuple(map(renumbered, formula.steps)),
        operands=formula.operands[:number] + formula.operands[number + 1 :],
    )
    sources = reader.sources[:number] + reader.sources[number + 1 :]
    return product._replace(target=reader.target, formula=formula, sources=sources, factors=factors)


def _without_unused_slots(chain: Chain) -> Chain:
    used = sorted([*(x.slot for x in chain.operands), *(x.target for x in chain.stages)])
    new = {old: number for number, old in enumerate(used)}
    stages = (
        stage._replace(
            target=new[stage.target],
            sources=tuple(new[x] for x in stage.sources),
            factors=tuple(x._replace(slot=new[x.slot]) for x in stage.factors),
        )
        for stage in chain.stages
    )
    return dataclasses.replace(
        chain,
        slots=tuple(chain.slots[x] for x in used),
        operands=tuple(x._replace(slot=new[x.slot]) for x in chain.operands),
        stages=tuple(stages),
        results=tuple(x._replace(slot=new[x.slot]) for x in chain.results),
    )
