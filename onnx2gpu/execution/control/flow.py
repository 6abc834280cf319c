"""If, Loop and Scan. The host decides what runs next, while the tensors stay on the device."""

import math
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from onnx2gpu.execution.control.sequences import element, number, stack, with_axis_moved
from onnx2gpu.execution.values import Data, Runner, SharedList, Value
from onnx2gpu.graph.dtypes import BOOL, INT64, DType
from onnx2gpu.graph.movement import normal_axis
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.model import Body, Initializer, Node
from onnx2gpu_runtime.errors import ModelError

EmptyOutputs = Sequence[Initializer | str]
"""From the reader: what each output of a body stacks up to in no iterations, if that is known."""

_GATHER_OPSET = 13
_slicing_bodies = WeakKeyDictionary[Body, Body]()


def branch(
    runner: Runner, condition: Value, *, then_branch: Body, else_branch: Body
) -> tuple[Value, ...]:
    """The tracer inlines the branch instead, where it can tell which one is taken."""
    return tuple(runner.function(then_branch if number(runner, condition) else else_branch)(()))


def loop(
    runner: Runner,
    trip_count: Value = None,
    condition: Value = None,
    *initial: Value,
    body: Body,
    empty_outputs: EmptyOutputs,
    counter_rank: int = 0,
    condition_rank: int | None = None,
) -> tuple[Value, ...]:
    """The body's condition counts even if the node has none, as exporters expect for `break`."""
    limit = math.inf if trip_count is None else number(runner, trip_count)
    step, carried = runner.function(body), 1 + len(initial)
    condition = np.array(True) if condition is None else condition
    if condition_rank is not None:
        condition = _with_rank(bool(number(runner, condition)), BOOL, condition_rank)
    state = _variables(runner, [condition, *initial])
    collected, iteration = _collectors(body, carried), 0
    while iteration < limit and number(runner, state[0]):
        counter = _with_rank(iteration, INT64, counter_rank)
        state = _collect(runner, step([counter, *state]), collected)
        iteration += 1
    empties = zip(collected, empty_outputs[carried:], strict=True)
    return *state[1:], *(_stacked(runner, parts, empty) for parts, empty in empties)


def scan(
    runner: Runner,
    *operands: Value,
    body: Body,
    empty_outputs: EmptyOutputs,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    initial, scanned = _split_operands(runner, operands, num_scan_inputs)
    axes = _each(scan_input_axes, len(scanned), "scan_input_axes")
    axes = [normal_axis(axis, len(x.shape)) for x, axis in zip(scanned, axes, strict=True)]
    step = runner.function(_slicing(body, axes))
    collected = _collectors(body, len(initial))
    length = _common_length(scanned, axes)
    state = _iterate(runner, step, initial, scanned, scan_input_directions, length, collected)
    outputs = []
    for parts, empty, backwards, axis in zip(
        collected,
        empty_outputs[len(initial) :],
        _each(scan_output_directions, len(collected), "scan_output_directions"),
        _each(scan_output_axes, len(collected), "scan_output_axes"),
        strict=True,
    ):
        stacked = _stacked(runner, parts[::-1] if backwards else parts, empty)
        outputs.append(with_axis_moved(runner, stacked, 0, axis))
    return *state, *outputs


def scan_batches(
    runner: Runner,
    sequence_lens: Value,
    *operands: Value,
    body: Body,
    empty_outputs: EmptyOutputs,
    num_scan_inputs: int,
    directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    """Opset 8 scans each item of a batch by itself, and pads the outputs of the shorter ones."""
    initial, scanned = _split_operands(runner, operands, num_scan_inputs)
    batch, longest = (_common_length(scanned, [axis] * len(scanned)) for axis in (0, 1))
    lengths = [longest] * batch if sequence_lens is None else runner.array(sequence_lens).tolist()
    if not batch or len(lengths) != batch or not all(0 < n <= longest for n in lengths):
        raise ModelError(f"the lengths {lengths} do not fit {batch} sequences of {longest}")
    step = runner.function(_slicing(body, [0] * len(scanned)))
    items = []
    for index, length in enumerate(lengths):
        state, inputs = ([element(runner, x, index) for x in xs] for xs in (initial, scanned))
        collected = _collectors(body, len(initial))
        final = _iterate(runner, step, state, inputs, directions, length, collected)
        for parts in collected:
            parts += [np.zeros(parts[0].shape, parts[0].dtype)] * (longest - length)
        items.append([*map(runner.data, final), *(stack(runner, parts) for parts in collected)])
    return tuple(stack(runner, parts) for parts in zip(*items, strict=True))


def _with_rank(value: int, dtype: DType, rank: int) -> Data:
    return np.array([value] if rank else value, dtype)


def _variables(runner: Runner, values: Sequence[Value]) -> list[Value]:
    """Turn constants into data. A body would fold them in, and so need a plan for each value."""
    return [x if x is None or isinstance(x, list | SharedList) else runner.data(x) for x in values]


def _collectors(body: Body, carried: int) -> list[list[Data]]:
    return [[] for _ in body.outputs[carried:]]


def _collect(runner: Runner, results: list[Value], collected: list[list[Data]]) -> list[Value]:
    """Keep an iteration's last results, and return the others, which the next one takes."""
    carried = len(results) - len(collected)
    for parts, result in zip(collected, results[carried:], strict=True):
        parts.append(runner.data(result))
    return _variables(runner, results[:carried])


def _stacked(runner: Runner, parts: Sequence[Data], empty: Initializer | str) -> Data:
    if parts:
        return stack(runner, parts)
    if not isinstance(empty, Initializer):
        raise ModelError("it ran no iterations, and its body does not declare its outputs' types")
    return np.empty(empty.shape, empty.dtype)


def _each(values: Sequence[int], count: int, attribute: str) -> Sequence[int]:
    if values and len(values) != count:
        raise ModelError(f"{attribute} has {len(values)} entries, not {count}")
    return values or [0] * count


def _split_operands(
    runner: Runner, operands: Sequence[Value], scanned_count: int
) -> tuple[list[Value], list[Data | Tensor]]:
    """The initial state and the scanned tensors, of which constants stay among the weights."""
    scanned = [x if isinstance(x, Tensor) else runner.data(x) for x in operands[-scanned_count:]]
    return _variables(runner, operands[:-scanned_count]), scanned


def _common_length(scanned: Sequence[Data | Tensor], axes: Sequence[int]) -> int:
    lengths = [
        int(x.shape[normal_axis(axis, len(x.shape))]) for x, axis in zip(scanned, axes, strict=True)
    ]
    if len(set(lengths)) > 1:
        raise ModelError(f"the scanned inputs have the different lengths {lengths}")
    return lengths[0]


def _slicing(body: Body, axes: Sequence[int]) -> Body:
    """A body that takes whole tensors and positions in them, so that slices need no dispatch."""
    if body not in _slicing_bodies:
        state, slices = body.inputs[: -len(axes)], body.inputs[-len(axes) :]
        wholes, positions = ([f"\0{role} of {x}" for x in slices] for role in ("whole", "position"))
        gathers = (
            Node(name, "Gather", _GATHER_OPSET, (whole, position), (name,), {"axis": axis})
            for name, whole, position, axis in zip(slices, wholes, positions, axes, strict=True)
        )
        inputs = *state, *wholes, *positions
        _slicing_bodies[body] = Body(inputs, body.outputs, (*gathers, *body.nodes))
    return _slicing_bodies[body]


def _iterate(
    runner: Runner,
    step: Callable[[Sequence[Value]], list[Value]],
    initial: Sequence[Value],
    scanned: Sequence[Value],
    directions: Sequence[int],
    length: int,
    collected: list[list[Data]],
) -> list[Value]:
    state, directions = list(initial), _each(directions, len(scanned), "the list of directions")
    for i in range(length):
        positions = [np.array(length - 1 - i if back else i, np.int32) for back in directions]
        state = _collect(runner, step([*state, *scanned, *positions]), collected)
    return state
