"""How threads go through what a reduction combines.

A row is what one result combines, and its elements are the columns. Vectors run along
whichever of the two is contiguous in memory.
"""

from collections.abc import Sequence

from onnx2gpu.graph.moments import Moments
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import Size, hint, same, same_shape
from onnx2gpu.planner.positions import LANE, Sweep, position_of, sweep, variable, woven
from onnx2gpu.planner.spec import Kernel
from onnx2gpu.planner.storage import vector_layout
from onnx2gpu_runtime.plan import Role

WOVEN_THREADS = 32


class Rows:
    def __init__(self, kernel: Kernel, most_lanes: tuple[int, int]) -> None:
        """`most_lanes` is for vectors across rows, and for those along a row."""
        reduction = kernel.anchors[0]
        assert isinstance(reduction, Reduce | Moments)
        shape = kernel.terms_shape
        axis = kernel.contiguous_axis(reduction.inputs[0])
        self.along_row = axis in reduction.axes
        reads_narrow = any(x.dtype.itemsize < 4 for x in kernel.operands.values())
        is_narrow = reads_narrow or kernel.in_half(reduction.dtype)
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
        is_whole = kernel.role is Role.OUTPUT and same_shape(kernel.result.shape, shape)
        is_last = self.along_row and reduction.axes == (len(shape) - 1,) and not kernel.chain
        is_long = 2 * hint(shape[-1]) > WOVEN_THREADS * lanes
        if is_whole and is_last and is_long and not same(shape[-1] % lanes, 0):
            # Rows that are not aligned are stored lane by lane, which is slow unless woven.
            self.columns = woven("column", shape, axis, lane, lanes, WOVEN_THREADS)
        self.position = position_of(self.rows, self.columns)
        self.mask = self.rows.mask + self.columns.mask
        self.result_position = position_of(
            self.rows, Sweep(1, dict.fromkeys(reduction.axes, 0), ())
        )
        self.result_lane: Size = 0 if self.along_row else lane
