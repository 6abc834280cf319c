"""The tiled matrix product."""

from collections.abc import Sequence

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.movement import replaced
from onnx2gpu.graph.sizes import Expr, hint, product
from onnx2gpu.graph.tensor import Input, Tensor
from onnx2gpu.planner.costs.matmul import Problem, Reading, candidates
from onnx2gpu.planner.kernels.family import Ranked, epilogue_placement
from onnx2gpu.planner.mma import engine_for
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu.planner.mma.fragments import TYPICAL_OPEN_SIZE
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.positions import probe
from onnx2gpu.planner.spec import Kernel, KernelSpec, Placement
from onnx2gpu.planner.storage import SlicedLayout
from onnx2gpu.planner.values import is_gather, loads


def engine(anchors: Sequence[Tensor], nodes: Sequence[str], options: Options) -> Engine:
    (node,) = anchors
    assert isinstance(node, MatMul)
    a, b = node.inputs
    if options.is_decoder and b.is_fixed:  # A step takes the engine of a prompt, and its layout.
        node = MatMul(Input(replaced(a.shape, -2, TYPICAL_OPEN_SIZE), a.dtype), b)
    return engine_for(node, options.in_half(node.dtype, nodes), options.capabilities)


def place(kernel: Kernel) -> Placement:
    assert kernel.engine
    lanes = kernel.engine.lanes
    return epilogue_placement(kernel, *probe(kernel.anchors[-1].shape, -1, lanes), lanes, half=True)


def rank(spec: KernelSpec) -> Ranked:
    (node,) = spec.anchors
    rows, columns = node.shape[-2:]
    problem = problem_of(spec)
    # A tile that just fills the device today may need a second wave for tomorrow's rows.
    is_by_fixed_matrix = isinstance(columns, int) and isinstance(node.inputs[0].shape[-1], int)
    scales = rows.scope.scales if isinstance(rows, Expr) and is_by_fixed_matrix else (1.0,)
    likely_rows = tuple(max(round(hint(rows) * scale), 1) for scale in scales)
    return Ranked(problem, candidates(problem, likely_rows, spec.options.target))


def problem_of(kernel: Kernel) -> Problem:
    (node,) = kernel.anchors
    assert isinstance(node, MatMul) and kernel.engine
    a, b = node.inputs
    return Problem(
        hint(product(node.shape[:-2])),
        hint(node.shape[-2]),
        hint(node.shape[-1]),
        hint(a.shape[-1]),
        kernel.engine,
        kernel.can_split,
        (_reading(kernel, a, kernel.engine.lanes), _reading(kernel, b, kernel.engine.lanes)),
        node.period,
    )


def _reading(kernel: Kernel, x: Tensor, lanes: int) -> Reading:
    storage = kernel.operands.get(x)
    if storage and isinstance(storage.layout, SlicedLayout):
        itemsize = storage.dtype.itemsize * storage.layout.limbs
        return Reading(loads=1, itemsize=itemsize, is_weight=True, is_window=False)
    position, lane = probe(x.shape, -1, lanes)
    read = list(loads(kernel.evaluator().value(x, position)))
    return Reading(
        loads=sum(lanes if is_gather(load, lane, lanes) else 1 for load in read),
        itemsize=max((load.storage.dtype.itemsize for load in read), default=0),
        is_weight=bool(storage and storage.weight),
        is_window=not isinstance(x, Packed) and any(load.mask for load in read),
    )
