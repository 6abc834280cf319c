"""Random graphs against ONNX Runtime, each under a random configuration of the planner.

ONNX2GPU_TEST_GRAPHS sets how many the long run takes. `check_graph(seed)` repeats a failure.
"""

import math
import os
from collections import Counter
from dataclasses import replace
from random import Random

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import seed as with_seed
from hypothesis import strategies as st

import onnx2gpu
from onnx2gpu.codegen.kernels import matmul
from onnx2gpu.execution import arguments, executor
from onnx2gpu.graph import convolution, scan
from onnx2gpu.graph.rewrites import moments
from onnx2gpu.planner import layout, legalize, overlap, storage
from onnx2gpu.planner.costs import attention as attention_costs
from onnx2gpu.planner.costs import patch as patch_costs
from onnx2gpu.planner.fusion import epilogues, rereads
from onnx2gpu.planner.kernels import attention, rows
from onnx2gpu.planner.kernels import convolution as halos
from onnx2gpu.planner.rules import gated_product, normalized_window, partial_sums, projection
from onnx2gpu_runtime.devices.device import open_device
from tests.bfloat16_matrices import in_limbs
from tests.oracle import CONFIGURATIONS
from tests.plan_checker import check_every_plan
from tests.planning import pick_tiles
from tests.random_graphs import RUNS
from tests.random_steps import random_graph
from tests.text_models import segments

SHORT_RUN = 25
LONG_RUN = int(os.environ.get("ONNX2GPU_TEST_GRAPHS", "1000"))
TOLERANCES = {"fp32": 2e-4, "fp16": 1e-2}
"""Of the largest magnitude that went into a result."""
TO_INTEGERS = ("Cast", "QuantizeLinear", "DynamicQuantizeLinear")

LIMITS = {
    "no matrices": {"matrix": None},
    "no float16": {"matrix": None, "float16": False},
    "no subgroups": {"matrix": None, "subgroup_size": None},
    "no memory model": {"matrix": None, "memory_model": False},
    "no 64 bits": {"int64": False, "float64": False},
    "4 bindings": {"max_bindings": 4},
    "16 KiB shared": {"shared_bytes": 16_384, "max_threads": 128},
    "few groups": {"max_groups": 3},
    "many multiprocessors": {"multiprocessors": 132},
}
THRESHOLDS = {
    "as if large": [
        (layout, "WORTH_A_DISPATCH", 0),
        (layout, "_MIN_REREADS", 0),
        (legalize, "MIN_MATVEC_WEIGHTS", 0),
        (rereads, "WORTH_A_DISPATCH", 0),
        (rereads, "OPERATIONS_WORTH_A_DISPATCH", 0),
    ],
    "every halo": [
        (halos, name, 2) for name in ("MIN_PRODUCTS_PER_CORE", "MIN_PIXELS", "MIN_TAPS")
    ],
    "every patch": [(patch_costs, "WORTHWHILE", math.inf)],
    "every joint kernel": [
        (rule, "WORTHWHILE", math.inf)
        for rule in (gated_product, normalized_window, partial_sums, projection)
    ],
    "short blocks": [
        (module, *block)
        for module in (storage, convolution)
        for block in (("CHANNEL_BLOCK", 8), ("CODE_BLOCK", 16))
    ],
    "as if long": [
        (epilogues, "SHORT_ROW", 2),
        (epilogues, "SHORT_LAST_AXIS", 2),
        (legalize, "SHORT_GROUP", 2),
        (moments, "MIN_CHANNEL_LENGTH", 2),
        (scan, "CHUNK", 4),
        (attention_costs, "LEAST_LAGGING_STEPS", 0),
        (rows, "WOVEN_THREADS", 2),
        (attention, "MAX_PART_WIDTH", 32),
        (matmul, "MIN_UNALIGNED_RESULTS", 0),
        (scan, "LONG", 4),
    ],
    "one plan for all sizes": [(arguments, "VOLUME_STEP", 2**60)],  # as far as guards allow
}
"""These send small tensors down the paths that large ones take."""
CHANCES = dict.fromkeys(LIMITS, 0.15) | {
    "many multiprocessors": 0.4,
    "no layouts": 0.1,
    "small bindings": 0.15,
    "tiles of a GPU": 0.04,  # which a software driver is slow to compile
    "fp16": 0.45,
    "limbs": 0.4,
    "unfused": 0.15,
    "as if large": 0.4,
    "as if long": 0.2,
    "every halo": 0.6,
    "every patch": 0.6,
    "every joint kernel": 0.7,
    "short blocks": 0.4,
    "one plan for all sizes": 0.6,
    "any candidate": 0.6,
    "slices": 0.5,
}
TAKEN = {f"{kind}{way}" for kind in ("Tile", "ReduceTile") for way in ("", " split")} | {
    "AttentionTile",
    "Blocking",
    "Cut",
    "HaloTile",
    "PatchTile",
}


def capabilities_for(drawn, graph):
    capabilities = open_device().capabilities
    for name in drawn & LIMITS.keys():
        capabilities = replace(capabilities, **LIMITS[name])
    if "no layouts" in drawn:
        capabilities = CONFIGURATIONS["no-layouts"].applied_to(capabilities)
    if "tiles of a GPU" in drawn:
        capabilities = replace(capabilities, software=False)
    # Work spaces must fit in one binding: those of a scatter, and of split sums.
    scatters = any(item.op_type == "ScatterElements" for item in graph.nodes)
    if "small bindings" in drawn and "4 bindings" not in drawn and not scatters:
        values = graph.inputs + graph.constants + graph.values
        largest = max(array.nbytes for x in values for array in x.arrays)
        half = 1 << max(largest.bit_length() - 2, 10)
        capabilities = replace(capabilities, max_binding_bytes=half, memory_model=False)
    return capabilities


def configure(patch, graph, random):
    """Draw a configuration and apply it. The set that it returns grows as kernels are chosen."""
    drawn = {name for name, chance in CHANCES.items() if random.random() < chance}
    capabilities = capabilities_for(drawn, graph)
    if "limbs" in drawn:
        capabilities = in_limbs(patch, capabilities)
    patch.setattr(open_device(), "capabilities", capabilities)
    check_every_plan(patch, capabilities)
    for name in drawn & THRESHOLDS.keys():
        for module, threshold, value in THRESHOLDS[name]:
            patch.setattr(module, threshold, value)

    def choose_any(problem, candidates):
        split = [option for option in candidates if getattr(option, "splits", 1) > 1]
        taken = random.choice(random.choice([candidates, split or candidates]))
        drawn.add(type(taken).__name__ + " split" * (taken in split))
        return taken

    def cut_anywhere(cuts, options):
        drawn.update(["Cut"] if cuts else [])
        return random.choice(random.choice([cuts, cuts[-3:]])) if cuts else None

    if "slices" in drawn:
        patch.setattr(executor, "LEAST_BATCH_BYTES", 0)
        patch.setattr(overlap, "choose", cut_anywhere)
    if "any candidate" in drawn:
        pick_tiles(patch, choose_any)
    return drawn


def check_graph(seed):
    """Return what was drawn."""
    graph, random = random_graph(seed), Random(f"configuration {seed}")
    with pytest.MonkeyPatch.context() as patch:
        drawn = configure(patch, graph, random)
        ends, share = graph.ends(), 1 if "unfused" in drawn else 0.05
        outputs = [x for x in graph.values if random.random() < share or x in ends]
        precision = "fp16" if "fp16" in drawn else "fp32"
        has_halves = any(x.dtype == np.float16 for x in graph.values)
        tolerance = TOLERANCES["fp16" if has_halves else precision]
        with onnx2gpu.Session(graph.model(outputs), precision=precision) as session:
            for run in range(RUNS):
                results = session.run(None, graph.feeds(run))
                for got, x in zip(results, outputs, strict=True):
                    error = 0 if x.is_exact else tolerance * x.scale
                    place = f"{x.name} in run {run} with {sorted(drawn)}"
                    np.testing.assert_allclose(
                        got, x.arrays[run], 0, error, False, place, strict=True
                    )
            check_repeatable(session, graph, results)
    return drawn


def check_repeatable(session, graph, results):
    """A call full of NaN leaves no trace, and the same input gives the same bits."""
    feeds, repairs = graph.feeds(RUNS - 1), segments(session).compiler.repairs
    widened = repairs.repaired
    spoiled = {name: x * np.nan if x.dtype.kind == "f" else x for name, x in feeds.items()}
    session.run(None, spoiled)
    if repairs.repaired != widened and any(item.op_type in TO_INTEGERS for item in graph.nodes):
        # An integer made of NaN may be any number, and so one that halves cannot hold.
        results = session.run(None, feeds)
    for again, before in zip(session.run(None, feeds), results, strict=True):
        assert again.tobytes() == before.tobytes()


def check_graphs(count, first_seed):
    drawn = Counter()

    @with_seed(first_seed)
    @settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[Phase.generate],  # A smaller seed is no simpler graph.
        suppress_health_check=list(HealthCheck),
    )
    @given(st.integers(0, 2**48))
    def matches_onnx_runtime(seed):
        drawn.update(check_graph(seed))

    matches_onnx_runtime()
    return drawn


def test_random_graphs():
    assert check_graphs(SHORT_RUN, first_seed=0).keys() >= LIMITS.keys()


@pytest.mark.slow
def test_many_random_graphs_draw_every_choice():
    drawn = check_graphs(LONG_RUN, first_seed=1)
    print(dict(drawn))
    assert drawn.keys() >= CHANCES.keys() | TAKEN
