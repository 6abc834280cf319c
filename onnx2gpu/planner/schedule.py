"""Groups dispatches into stages. Those of one stage run together, with a barrier before them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from onnx2gpu.planner.storage import GrowingLayout, Storage

LOOKBACK = 4
"""How many stages earlier than the model's order a dispatch may run. Each holds memory longer."""


class Use(NamedTuple):
    """How a dispatch uses a buffer."""

    storage: Storage
    reads: bool
    writes: bool
    parts: int
    """Its bindings."""


def schedule(
    dispatches: Sequence[Sequence[Use]], slices: Collection[Storage] = ()
) -> list[list[int]]:
    """The numbers of the dispatches in each stage. Nothing earlier waits for one of `slices`."""
    earliest = 0
    stages: list[list[int]] = []
    written: dict[Storage, int] = {}
    touched: dict[Storage, int] = {}
    for number, uses in enumerate(dispatches):
        if any(use.storage in slices and use.storage not in touched for use in uses):
            earliest = len(stages)
        conflicts = ((touched if use.writes else written).get(use.storage, -1) for use in uses)
        # Nothing waits for a cache's new entries, so they are written beside the last dispatch.
        appends = any(use.writes and isinstance(use.storage.layout, GrowingLayout) for use in uses)
        stage = max(max(conflicts) + 1, len(stages) - 1 - (0 if appends else LOOKBACK), earliest)
        if stage == len(stages):
            stages.append([])
        stages[stage].append(number)
        for use in uses:
            touched[use.storage] = max(stage, touched.get(use.storage, stage))
            if use.writes:
                written[use.storage] = stage
    return stages
