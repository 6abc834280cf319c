"""What plans look like, for a large GPU and for the least device. None of this needs a driver."""

from dataclasses import replace
from functools import cache, lru_cache

import numpy as np
import pytest

from models import zoo_graphs
from onnx2gpu.conversion import load_model
from onnx2gpu.graph.tensor import Input
from onnx2gpu.importer.constants import initializer_tensor
from onnx2gpu.importer.tracer import Tracer
from onnx2gpu.planner.arena import MAX_CROWD
from onnx2gpu.planner.blueprint import Blueprint
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.capabilities import Capabilities, FragmentLayout, MatrixUnit
from onnx2gpu_runtime.plan import Role
from tests.oracle import Example, const, node, normal
from tests.plan_checker import check_plan, live_buffers, peak_live_bytes, stages

LAYOUT = FragmentLayout(
    thread_bits=((0, 2), (0, 4), (1, 0), (2, 0), (4, 0)),
    elements=((0, 0), (0, 1), (0, 8), (0, 9), (8, 0), (8, 1), (8, 8), (8, 9)),
)
LARGE = Capabilities(
    multiprocessors=132,
    subgroup_size=32,
    matrix=MatrixUnit(16, 16, 16, bfloat16=True, layouts=(LAYOUT, LAYOUT)),
    float16=True,
    float64=True,
    int64=True,
    memory_model=True,
    max_threads=1024,
    max_groups=2**31 - 1,
    max_bindings=1000,
    max_binding_bytes=2**31,
    shared_bytes=49_152,
    alignment=128,
)
DEVICES = {
    "large-fp16": Options(LARGE, half=True),
    "large-fp32": Options(LARGE),
    "least": Options(Capabilities()),
}


def unchecked_plan(proto, options):
    """The plan and extents of a model whose shapes are fixed."""
    model = load_model(proto)
    inputs = {port.name: Input(port.shape, port.dtype) for port in model.inputs}
    weight = cache(lambda name: initializer_tensor(name, model.initializers[name]))
    tracer = Tracer(lambda name: inputs[name] if name in inputs else weight(name))
    for item in model.body.nodes:
        tracer.trace(item)
    blueprint = Blueprint({tracer[name]: Role.OUTPUT for name in model.body.outputs}, options)
    return blueprint.plan, blueprint.extents(blueprint.sizes)


def planned(proto, options):
    plan, extents = unchecked_plan(proto, options)
    check_plan(plan, extents, options.capabilities)
    return plan, extents


def plan_of(*results, device="large-fp16"):
    example = Example(*results)
    example.declare_outputs([np.float32(0)] * len(results))
    return planned(example.model, DEVICES[device])


@lru_cache(maxsize=1)
def network(name):
    return zoo_graphs.load(name, None)


def conv(x, channels=16):
    return node("Conv", x, const(normal(16, channels, 3, 3)), const(normal(16)), pads=[1] * 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", zoo_graphs.NAMES)
def test_memory_is_near_the_peak_of_what_is_live(name, device):
    plan, extents = planned(network(name), DEVICES[device])
    assert extents.arena_bytes <= 1.25 * peak_live_bytes(plan, extents)


@pytest.mark.parametrize("device", ["large-fp16", "large-fp32"])
@pytest.mark.parametrize(("name", "most"), [("mobilenet_v2", 58), ("resnet50", 60)])
def test_dispatches_of_a_network(name, most, device):
    plan, _ = planned(network(name), DEVICES[device])
    assert len(plan.dispatches) <= most


@pytest.mark.parametrize("device", DEVICES)
def test_independent_branches_have_no_barrier_between_them(device):
    x = normal(1, 16, 8, 8)
    plan, _ = plan_of(conv(conv(x)), conv(conv(x)), device=device)
    first = stages(plan)
    assert [first.count(stage) for stage in set(first)] == [2] * (len(first) // 2)


def test_a_pad_before_a_convolution_costs_no_dispatch():
    plan, _ = plan_of(conv(node("Pad", normal(1, 16, 8, 8), [0, 0, 1, 2, 0, 0, 2, 1])))
    assert len(plan.dispatches) == 1


def test_an_elementwise_chain_costs_no_dispatch():
    y = conv(normal(1, 16, 8, 8))
    gated = node("Mul", y, node("Sigmoid", node("Add", y, normal(1, 16, 8, 8))))
    plan, _ = plan_of(node("Clip", node("Tanh", gated), -0.5, 0.5))
    assert len(plan.dispatches) == 1


def test_the_checker_sees_a_missing_barrier():
    plan, extents = plan_of(conv(conv(normal(1, 16, 8, 8))))
    racing = tuple(replace(dispatch, barrier=False) for dispatch in plan.dispatches)
    with pytest.raises(AssertionError, match="no barrier"):
        check_plan(replace(plan, dispatches=racing), extents, LARGE)


def test_the_checker_sees_overlapping_buffers():
    plan, extents = plan_of(conv(conv(conv(normal(1, 16, 8, 8)))))
    assert max(map(len, live_buffers(plan))) > 1
    with pytest.raises(AssertionError, match="overlap"):
        check_plan(plan, replace(extents, offsets=[0] * len(extents.offsets)), LARGE)


@pytest.mark.parametrize("device", DEVICES)
def test_more_reductions_in_a_row_than_shared_memory_holds(device):
    x = normal(16, 16)
    for _ in range(7):
        x = node("Softmax", x, axis=0)
    plan, _ = plan_of(x, device=device)
    assert 1 < len(plan.dispatches) <= 7


def test_a_crowd_of_live_buffers_does_not_overlap():
    x = normal(8, 8)
    products = [node("MatMul", x, normal(8, 8)) for _ in range(2 * MAX_CROWD)]
    plan, _ = plan_of(node("Concat", *products, axis=0), node("Concat", *products, axis=1))
    assert max(map(len, live_buffers(plan))) > MAX_CROWD
