"""ONNX's node tests with no CPU to fall back to, and random graphs that are cut in many ways."""

from functools import partial
from random import Random

import numpy as np
import pytest
from onnx import helper

from tests.node_cases import run_case
from tests.provider.sessions import errors, onnxruntime, parts, session
from tests.random_graphs import RUNS
from tests.random_steps import random_graph
from tests.test_onnx_node_tests import core_cases, listed_failure
from tests.test_properties import TOLERANCES

SHARES = 16


def is_loaded_by_onnx_runtime(proto):
    """Before it asks any provider, it refuses newer opsets, and shapes that it infers wrongly."""
    core = onnxruntime.capi._pybind_state
    try:
        core.InferenceSession(core.SessionOptions(), proto.SerializeToString(), False, False)
    except (errors.Fail, errors.InvalidGraph, errors.InvalidArgument):
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("share", range(SHARES))
def test_node_cases(share):
    cases = [case for case in core_cases()[share::SHARES] if not listed_failure(case)]
    cases, problems = [case for case in cases if is_loaded_by_onnx_runtime(case.model)], []
    assert cases
    for case in cases:
        try:
            # Its optimiser would compute a model without inputs on the CPU.
            run_case(case, partial(session, alone=True, optimise=False))
        except Exception as error:
            problems.append(f"{case.name}: {error!r}")
    print(len(cases), "cases")
    assert not problems, "\n".join(problems)


def cut(proto, graph, random):
    """Send some values through `Imputer`, which we lack, and which changes only NaN."""
    values = [x for x in graph.values if x.dtype == np.float32 and x.rank]
    names = {x.name for x in values if all(a.size for a in x.arrays) and random.random() < 0.3}
    nodes = []
    for node in proto.graph.node:
        nodes.append(node)
        for at, name in enumerate(node.output):
            if name in names:
                node.output[at] = f"{name} before"
                imputer = helper.make_node(
                    "Imputer", [node.output[at]], [name], domain="ai.onnx.ml"
                )
                fill = {"imputed_value_floats": [0.0], "replaced_value_float": np.nan}
                imputer.attribute.extend(map(helper.make_attribute, fill, fill.values()))
                nodes.append(imputer)
    proto.graph.CopyFrom(
        helper.make_graph(
            nodes, "cut", proto.graph.input, proto.graph.output, proto.graph.initializer
        )
    )
    proto.opset_import.append(helper.make_opsetid("ai.onnx.ml", 3))
    return proto


def check_graph(seed):
    """Return the number of parts."""
    graph, random = random_graph(seed), Random(f"cuts {seed}")
    outputs = graph.ends()
    if not is_loaded_by_onnx_runtime(proto := cut(graph.model(outputs), graph, random)):
        return 0
    opened = session(proto, optimise=False)
    has_halves = any(x.dtype == np.float16 for x in graph.values)
    tolerance = TOLERANCES["fp16" if has_halves else "fp32"]
    for run in range(RUNS):
        for got, x in zip(opened.run(None, graph.feeds(run)), outputs, strict=True):
            error, place = 0 if x.is_exact else tolerance * x.scale, f"{x.name} of seed {seed}"
            np.testing.assert_allclose(got, x.arrays[run], 0, error, False, place, strict=True)
    return len(parts(opened))


@pytest.mark.parametrize("seeds", [range(5), pytest.param(range(5, 200), marks=pytest.mark.slow)])
def test_random_graphs_with_unsupported_nodes(free_copies, seeds):
    counts = list(map(check_graph, seeds))
    print(np.bincount(counts), "graphs by their number of parts")
    assert max(counts) > 1 and counts.count(0) < len(counts) / 4
