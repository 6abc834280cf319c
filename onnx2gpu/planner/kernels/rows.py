"""How threads go through what a reduction combines.

A row is what one result combines, and its elements are the columns. Vectors run along
whichever of the two is contiguous in memory.
"""

from collections.abc import Mapping, Sequence

from onnx2gpu.graph.reduction import Reduce, identity
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.glsl.functions import Function
from onnx2gpu.planner.job import Job
from onnx2gpu.planner.packing import vector_layout
from onnx2gpu.planner.positions import LANE, Sweep, position_of, sweep, variable
from onnx2gpu.planner.values import Provided, Value


class Rows:
    def __init__(self, job: Job, reduction: Reduce, most_lanes: tuple[int, int]) -> None:
        """`most_lanes` is for vectors across rows, and for those along a row."""
        self._job, self._axes = job, reduction.axes
        shape = reduction.inputs[0].shape
        axis = job.context.contiguous_axis(reduction.inputs[0])
        self.along_row = axis in reduction.axes
        is_narrow = any(x.dtype.itemsize < 4 for x in job.operands) or job.in_half(reduction.dtype)
        self.lanes = lanes = most_lanes[self.along_row] if is_narrow else 4
        self.lane = lane = variable(LANE, lanes)
        self.width = 1 if self.along_row else lanes
        """How many results a thread has."""

        def sweep_of(name: str, axes: Sequence[int]) -> Sweep:
            if axis not in axes:
                return sweep(name, shape, axes, 0, 1, 1)
            pad = vector_layout(shape, axis, lanes).lanes
            return sweep(name, shape, sorted(axes, key=lambda a: a == axis), lane, lanes, pad)

        self.rows = sweep_of("row", [a for a in range(len(shape)) if a not in reduction.axes])
        self.columns = sweep_of("column", reduction.axes)
        self.position = position_of(self.rows, self.columns)
        self.guard = self.rows.guard + self.columns.guard

    def write_load(self, name: str, stage: Reduce, provided: Mapping[Tensor, Value]) -> None:
        fill = identity(stage.combiner, stage.dtype)
        value = self._job.evaluator(provided).masked(
            stage.inputs[0], self.position, self.guard, fill
        )
        self.function(name).returns(value)

    def function(self, name: str) -> Function:
        """For a vector of columns."""
        return Function(self._job.source, name, ["row", "column"], self.lane, self.lanes)

    def provided(self, stage: Reduce, name: str) -> Value:
        return Provided(stage.dtype, name, varies=not self.along_row)

    def write_store(self, name: str, provided: Mapping[Tensor, Value], *arrays: str) -> None:
        """For a result with one element for each row."""
        lane = 0 if self.along_row else self.lane
        function = Function(self._job.source, name, ["row", *arrays], lane, self.width)
        position = position_of(self.rows, Sweep(1, dict.fromkeys(self._axes, 0), ()))
        self._job.write_epilogue(function, provided, position, False, (), self.rows.guard)
