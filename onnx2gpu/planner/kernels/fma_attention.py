"""Flash attention on single threads, for any device and any size of head."""

from collections.abc import Sequence

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.dtypes import FLOAT32, is_computed_in_float32
from onnx2gpu.graph.sizes import hint, product, typical
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.fma_attention import Problem, candidates
from onnx2gpu.planner.kernels import matmul
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu.planner.mma.fma import FMA
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.spec import KernelSpec

SMALL_SCORES = 1 << 22
"""No more than these are stored, unless that lets matrix units multiply them."""
_FEW_KEYS, _BUSY_QUERIES = 256, 16
"""A workgroup goes through the keys alone. If they are many, each multiprocessor needs so many
queries, or three kernels that share out the keys are quicker."""

place = matmul.place


def pays(scores: MatMul, result: MatMul, options: Options) -> bool:
    """Whether to take this kernel, and not two products and a softmax."""
    if scores.dtype != result.dtype or not is_computed_in_float32(scores.dtype):
        return False
    capabilities = options.capabilities
    in_half = options.in_half(scores.dtype, [scores.origin, result.origin])
    if capabilities.matrix and (in_half or capabilities.matrix.bfloat16):
        # Only a no leaves a guard, so that no plan that stores them serves a much longer input.
        most = capabilities.max_binding_bytes // FLOAT32.itemsize
        return hint(scores.size) > most or scores.size > most
    return may_keep_keys_together(scores, options)


def may_keep_keys_together(scores: MatMul, options: Options) -> bool:
    queries, keys = hint(product(scores.shape[:-1])), typical(scores.shape[-1])
    fills_device = queries >= _BUSY_QUERIES * options.target.cores
    return queries * keys > SMALL_SCORES or keys <= _FEW_KEYS or fills_device


def engine(anchors: Sequence[Tensor], nodes: Sequence[str], options: Options) -> Engine:
    return FMA


def rank(spec: KernelSpec) -> Ranked:
    (node,) = spec.anchors
    *batch, queries, width = node.shape
    keys, depth = node.inputs[1].shape[-2:]
    problem = Problem(hint(product(batch)), hint(queries), typical(keys), hint(depth), hint(width))
    return Ranked(problem, candidates(problem, spec.options.target))
