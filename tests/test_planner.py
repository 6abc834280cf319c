"""What plans look like, for a large GPU and for the least device. None of this needs a driver."""

from dataclasses import replace
from functools import lru_cache

import pytest

from models import zoo_graphs
from onnx2gpu.codegen.kernels import WRITERS
from onnx2gpu.planner.memory import MAX_CROWD
from tests.oracle import const, node, normal, slow_except
from tests.plan_checker import (
    check_plan,
    check_shared_memory,
    live_buffers,
    peak_live_bytes,
    stages,
)
from tests.planning import DEVICES, LARGE, compiled, model_of

QUICK = {"decoder", "mobilenet_v2", "resnet50"}


def planned(proto, options):
    compilation, extents = compiled(proto, options)
    check_plan(compilation.executable.plan, extents, options.capabilities)
    return compilation.executable.plan, extents


def plan_of(*results, device="large-fp16"):
    return planned(model_of(*results), DEVICES[device])


@lru_cache(maxsize=1)
def network(name):
    return zoo_graphs.load(name, None)


def conv(x, channels=16):
    return node("Conv", x, const(normal(16, channels, 3, 3)), const(normal(16)), pads=[1] * 4)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", slow_except(QUICK, zoo_graphs.NAMES))
def test_memory_is_near_the_peak_of_what_is_live(name, device):
    plan, extents = planned(network(name), DEVICES[device])
    assert extents.arena_bytes <= 1.25 * peak_live_bytes(plan, extents)


@pytest.mark.parametrize("device", ["large-fp16", "large-fp32"])
@pytest.mark.parametrize(("name", "most"), [("mobilenet_v2", 44), ("resnet50", 56)])
def test_dispatches_of_a_network(name, most, device, monkeypatch):
    plan, _ = planned(network(name), DEVICES[device])
    assert sum(x.kernel != "prefetch" for x in plan.dispatches) <= most
    if name == "mobilenet_v2":
        monkeypatch.setattr("onnx2gpu.planner.rules.RULES", [])
        assert len(planned(network(name), DEVICES[device])[0].dispatches) > most


@pytest.mark.slow
@pytest.mark.parametrize("device", ["large-fp16", "large-fp32"])
@pytest.mark.parametrize("name", zoo_graphs.NAMES + zoo_graphs.HEAVY)
def test_a_network_fits_shared_memory(name, device):
    check_shared_memory(planned(network(name), DEVICES[device])[0], LARGE)


def test_equal_layers_are_written_once(monkeypatch):
    written, write = [], WRITERS["matmul"]
    monkeypatch.setitem(WRITERS, "matmul", lambda spec: written.append(spec) or write(spec))
    x = normal(1, 16, 8, 8)
    for _ in range(9):
        x = conv(x)
    plan, _ = plan_of(x)
    assert (len(plan.dispatches), len(written)) == (9, 3)
    assert len({buffer.weight.key for buffer in plan.buffers if buffer.weight}) == 2 * 9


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


def test_the_checker_sees_too_much_shared_memory():
    plan, _ = plan_of(conv(normal(1, 16, 8, 8)))
    with pytest.raises(AssertionError, match="shared memory"):
        check_shared_memory(plan, replace(LARGE, shared_bytes=256))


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


def test_what_a_model_repeats_is_computed_once():
    x, weights = normal(40, 64), const(normal(64, 64))
    twice = [node("Softmax", node("Tanh", x)) for _ in range(2)]
    plan, _ = plan_of(node("MatMul", node("Add", *twice), weights))
    assert [dispatch.kernel for dispatch in plan.dispatches] == ["reduce", "matmul"]
