"""Graphs that are very long, or that ask for very much."""

import cProfile
import pstats
import sys

import numpy as np
import pytest
from onnx import helper, numpy_helper

import onnx2gpu
from onnx2gpu.graph.movement import concat, pad
from onnx2gpu.graph.tensor import Constant, constant
from onnx2gpu.limits import MAX_FOLDED_BYTES
from tests.oracle import case, check_refused, const, node, normal, table
from tests.planning import DEVICES, compiled
from tests.processes import python

TRILLION = 10**12
TOO_LARGE = {
    "filled": node("ConstantOfShape", [10**6, 10**6]),
    "filled-at-run-time": node("ConstantOfShape", np.array([TRILLION])),
    "range": node("Range", 0, TRILLION, 1),
    "expanded": node("Expand", [1.0], [TRILLION]),
    "tiled": node("Tile", [1.0, 2.0], [TRILLION]),
    "padded": node("Pad", [1.0], [0, TRILLION]),
    "outer-product": node("MatMul", const(normal(10**5, 1)), const(normal(1, 10**5))),
    "resized": node("Resize", normal(1, 1, 2, 2), None, [1.0, 1.0, 1e6, 1e6], mode="linear"),
}


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_huge_tensor_is_refused(name):
    check_refused(TOO_LARGE[name], "past the limit")


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce this cap")
def test_refusing_huge_tensors_takes_little_memory():
    script = """
        import resource
        from tests.test_extreme_graphs import TOO_LARGE, test_a_huge_tensor_is_refused

        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        for name in TOO_LARGE:
            test_a_huge_tensor_is_refused(name)
        print("refused")
    """
    assert python(script, OPENBLAS_NUM_THREADS="1", LP_NUM_THREADS="1") == "refused\n"


def chain(*layer):
    """Repeats operators. Each takes the latest value, and a second input where one is named."""

    def nodes(count):
        for i in range(count):
            operator, *others = layer[i % len(layer)].split()
            others = [f"v{max(i - 2, 0)}" if name == "earlier" else name for name in others]
            yield helper.make_node(operator, [f"v{i}", *others], [f"v{i + 1}"])

    return nodes


def fan(branch, join, **attributes):
    def nodes(count):
        names = [f"v{i}" for i in range(1, count)]
        yield from (helper.make_node(branch, ["v0"], [name]) for name in names)
        yield helper.make_node(join, names, [f"v{count}"], **attributes)

    return nodes


LONG_GRAPHS = {
    "elementwise": chain("Tanh", "Add earlier"),
    "layers": chain("MatMul w", "Relu", "Softmax", "Add earlier"),
    "softmax-before-product": chain("MatMul w", "Relu", "Add earlier", "Softmax"),
    "one-row": chain("MatMul w", "Relu"),
    "sum": fan("Softmax", "Sum"),
    "concatenation": fan("Tanh", "Concat", axis=0),
}


@pytest.mark.parametrize("name", LONG_GRAPHS)
@pytest.mark.parametrize("count", [300, pytest.param(2000, marks=pytest.mark.slow)])
def test_reading_and_planning_grow_linearly(name, count):
    """Counted in function calls, which do not depend on the machine's load."""

    def calls(count):
        first = helper.make_tensor_value_info("v0", 1, [1 if name == "one-row" else 4, 8])
        last = helper.make_tensor_value_info(f"v{count}", 1, None)
        weight = numpy_helper.from_array(np.eye(8, dtype=np.float32), "w")
        graph = helper.make_graph(LONG_GRAPHS[name](count), name, [first], [last], [weight])
        with cProfile.Profile() as profile:
            compiled(helper.make_model(graph), DEVICES["large-fp16"])
        return pstats.Stats(profile).total_calls

    calls(10)  # for the imports and the templates
    assert calls(5 * count) < 6 * calls(count)


@pytest.mark.parametrize("grow", [lambda x: concat([x, x], 0), lambda x: pad(x, [0], [x.size])])
def test_the_host_does_not_fold_a_constant_that_keeps_growing(grow):
    x = constant(np.ones(1 << 22, np.float32))
    while x.size * x.dtype.itemsize <= MAX_FOLDED_BYTES:
        assert isinstance(x, Constant)
        x = grow(x)
    assert not isinstance(x, Constant)


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(("operator", "arity"), [("Neg", 1), ("Max", 2), ("Transpose", 1)])
def test_a_long_chain_needs_no_deep_stack_and_no_repeated_work(operator, arity, is_constant):
    length, x = 1200, np.arange(6400, dtype=np.float32).reshape(80, 80)
    nodes = [helper.make_node(operator, [f"v{i}"] * arity, [f"v{i + 1}"]) for i in range(length)]
    first, last = (helper.make_tensor_value_info(f"v{i}", 1, x.shape) for i in (0, length))
    weights = [numpy_helper.from_array(x, "v0")] * is_constant
    graph = helper.make_graph(nodes, "chain", [first] * (not is_constant), [last], weights)
    session = onnx2gpu.Session(helper.make_model(graph))
    np.testing.assert_array_equal(session.run(None, {} if is_constant else {"v0": x})[0], x)


OPEN = [{"n": 5}, {"n": 6}]


@table(
    {
        "step": case(node("Slice", normal("n"), [1], [2**62], [0], [2**40]), sizes=OPEN),
        "step-back": case(
            node("Slice", normal("n"), [-1], [-(2**62)], [0], [-(2**40)]), sizes=OPEN
        ),
        "step-at-run-time": node("Slice", normal(5), [1], [2**62], [0], np.array([2**40])),
        "stride": case(
            node("MaxPool", normal(1, 2, "n"), kernel_shape=[2], strides=[2**30]), sizes=OPEN
        ),
        "diagonal": case(node("Trilu", normal("n", 4), 2**40), sizes=OPEN),
        "large-multiple": case(node("Mul", node("Shape", normal("n")), 2**40), sizes=OPEN),
        "large-multiple-on-the-device": case(
            node("Add", node("Mul", node("Shape", normal("n")), 2**40), np.arange(100)), sizes=OPEN
        ),
    }
)
def test_numbers_beyond_32_bits_in_a_small_graph(row):
    row.check()
