"""The tiled matrix product."""

from collections.abc import Sequence

from onnx2gpu.graph.contraction import MatMul, Packed
from onnx2gpu.graph.movement import replaced
from onnx2gpu.graph.quantized import Dequantize, half_nibbles
from onnx2gpu.graph.sizes import Expr, hint, product, same
from onnx2gpu.graph.tensor import Elementwise, Input, Tensor
from onnx2gpu.planner.costs.matmul import Problem, Reading, candidates
from onnx2gpu.planner.kernels.family import Ranked, epilogue_placement
from onnx2gpu.planner.mma import engine_for
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu.planner.mma.fragments import TYPICAL_OPEN_SIZE
from onnx2gpu.planner.moments import has_room_to_join
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.positions import probe
from onnx2gpu.planner.spec import Kernel, KernelSpec, Placement
from onnx2gpu.planner.storage import SlicedLayout
from onnx2gpu.planner.values import is_gather, loads

_PLAIN_EPILOGUE = 8
"""The nodes that scale sums, add a bias and make codes."""
_NIBBLE_BYTES = 0.75
"""For each weight: a thread loads four bytes of codes and two of a scale, for eight."""


def engine(anchors: Sequence[Tensor], nodes: Sequence[str], options: Options) -> Engine:
    (node,) = anchors
    assert isinstance(node, MatMul)
    (a, b), in_half = node.inputs, options.in_half(node.dtype, nodes)
    if options.is_decoder and b.is_fixed and not (in_half or node.on_codes):
        # A step takes the engine of a prompt, and its layout. All engines lay halves out alike.
        node = MatMul(Input(replaced(a.shape, -2, TYPICAL_OPEN_SIZE), a.dtype), b)
    found = engine_for(node, in_half, options.capabilities)
    return found.with_plain_weights() if options.is_decoder or a.is_fixed else found


def place(kernel: Kernel) -> Placement:
    assert kernel.engine
    lanes = kernel.engine.lanes
    return epilogue_placement(kernel, *probe(kernel.anchors[-1].shape, -1, lanes), lanes, half=True)


def rank(spec: KernelSpec) -> Ranked:
    (node,) = spec.anchors
    rows, columns = node.shape[-2:]
    problem = problem_of(spec)
    problem = problem._replace(items=problem.items * spec.siblings)
    # A tile that just fills the device today may need a second wave for tomorrow's rows.
    is_by_fixed_matrix = isinstance(columns, int) and isinstance(node.inputs[0].shape[-1], int)
    scales = rows.scope.scales if isinstance(rows, Expr) and is_by_fixed_matrix else (1.0,)
    likely_rows = tuple(max(round(hint(rows) * scale), 1) for scale in scales)
    tiles = candidates(problem, likely_rows, spec.options.target)
    return Ranked(problem, [x for x in tiles if has_room_to_join(spec, x.rows, x.shared_vectors)])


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
        (_reading(kernel, a, kernel.engine), _reading(kernel, b, kernel.engine)),
        node.period,
        _epilogue_work(kernel, node) if node.on_codes else 1,
    )


def _epilogue_work(kernel: Kernel, node: MatMul) -> float:
    after = (x for x in kernel.body if x.serial > node.serial and isinstance(x, Elementwise))
    return max(sum(same(x.size, node.size) for x in after) / _PLAIN_EPILOGUE, 1)


def loaded_nibbles(kernel: Kernel, x: Tensor, engine: Engine) -> Dequantize | None:
    """An operand whose 4-bit codes go straight into fragments."""
    blocks = half_nibbles(x, engine.lanes) if engine.multiplies_halves else None
    return None if x in kernel.operands or blocks in kernel.operands else blocks


def _reading(kernel: Kernel, x: Tensor, engine: Engine) -> Reading:
    storage, lanes = kernel.operands.get(x), engine.operand_lanes
    if loaded_nibbles(kernel, x, engine) is not None:
        return Reading(
            loads=1, itemsize=_NIBBLE_BYTES, is_weight=True, is_window=False, unpacks=True
        )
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
