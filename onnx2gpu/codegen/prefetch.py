"""Brings weights into the cache ahead of their kernels, during stages that leave memory idle."""

from collections.abc import Iterable, Iterator
from itertools import takewhile

from onnx2gpu.codegen.link import Stage
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.sizes import ceil_div, hint
from onnx2gpu.planner.storage import Storage
from onnx2gpu.targets import Target
from onnx2gpu_runtime.capabilities import Capabilities
from onnx2gpu_runtime.plan import GRANULE, Role

LOOKAHEAD = 4
"""Stages. What is asked for earlier may be pushed out again."""
MOST_WEIGHTS = 12
LEAST_BYTES = 1 << 16
"""Smaller weights, such as biases, are not worth a binding."""
LEAST_OPERATIONS = 1 << 30
"""A smaller product asks for all its weights at once, and gains nothing."""
_THREADS, _LOADS = 256, 8


def with_prefetches(stages: list[Stage], target: Target) -> list[Stage]:
    if not target.cache.prefetch:
        return stages
    weights = [list(_weights(stage)) for stage in stages]
    if sum(hint(x.nbytes) for x in {x for own in weights for x in own}) <= target.cache.size:
        return stages
    extended = list(stages)
    for number in (number for number, own in enumerate(weights) if not own):
        # Up to the next stage that can prefetch.
        following = takewhile(weights.__getitem__, range(number + 1, len(stages))[:LOOKAHEAD])
        wanted = (weights[x] for x in following if _gains(stages[x]))
        if amounts := _amounts(wanted, target.cache.prefetch):
            extended[number] = [*stages[number], (None, _write(amounts, target.capabilities))]
    return extended


def _weights(stage: Stage) -> Iterator[Storage]:
    for _, code in stage:
        # Other kernels may read only a little of a weight, as a lookup does.
        if code.template in ("matmul", "matvec", "patch"):
            uses = (x for x in code.uses if x.storage.role is Role.WEIGHT and x.parts == 1)
            yield from (x.storage for x in uses if hint(x.storage.nbytes) >= LEAST_BYTES)


def _gains(stage: Stage) -> bool:
    return sum(hint(code.operations) for _, code in stage) >= LEAST_OPERATIONS


def _amounts(wanted: Iterable[list[Storage]], budget: int) -> dict[Storage, int]:
    """How many of the first bytes of each to read."""
    amounts: dict[Storage, int] = {}
    for weights in wanted:
        if budget <= 0 or len(amounts) + len(weights) > MOST_WEIGHTS:
            break
        total = sum(hint(x.nbytes) for x in weights)
        amounts |= {x: hint(x.nbytes) * min(budget, total) // total for x in weights}
        budget -= total
    return {x: nbytes for x, nbytes in amounts.items() if nbytes >= GRANULE}


def _write(amounts: dict[Storage, int], capabilities: Capabilities) -> Code:
    source = Source(capabilities)
    spans = [(source.share(x), nbytes // GRANULE) for x, nbytes in amounts.items()]
    groups = ceil_div(sum(count for _, count in spans), _THREADS * _LOADS)
    code = source.render(
        "prefetch", groups, _THREADS, spans=spans, stride=groups * _THREADS, granule=GRANULE
    )
    return code._replace(uses=[x._replace(writes=x.storage not in amounts) for x in code.uses])
