"""The product of a few rows and a matrix of weights."""

from collections.abc import Sequence

from onnx2gpu.graph.contraction import MatMul, MatVec
from onnx2gpu.graph.quantized import Dequantize
from onnx2gpu.graph.sizes import ceil_div
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.matvec import LANES, Problem, candidates
from onnx2gpu.planner.kernels import matmul
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.spec import KernelSpec


def engine(anchors: Sequence[Tensor], nodes: Sequence[str], options: Options) -> Engine | None:
    """That of a product of many rows, so that a decoder has one copy of the weights for both."""
    (node,) = anchors
    if not (options.is_decoder or options.in_half(node.dtype, nodes)):
        return None  # Plain float32 is more exact than two limbs.
    a, weights = node.inputs
    return matmul.engine([MatMul(a, weights)], nodes, options).with_plain_weights()


def rank(spec: KernelSpec) -> Ranked:
    products = [x for x in spec.anchors if isinstance(x, MatVec)]
    (rows, columns), weights = map(int, products[0].shape), products[0].inputs[1]
    blocks = quantized_blocks(products[0])
    stored = spec.operands.get(weights)
    limbs = spec.engine.limbs if stored and spec.engine else 1
    bits = 8 * limbs * (stored or weights).dtype.itemsize if blocks is None else blocks.bits
    vectors, stages = ceil_div(int(weights.shape[1]), LANES), len(spec.anchors) - len(products)
    problem = Problem(rows, columns, vectors, bits, len(products), stages)
    return Ranked(problem, candidates(problem, spec.options.target))


def quantized_blocks(product: MatVec) -> Dequantize | None:
    """Its weights, if a vector of them is whole words of codes with one scale."""
    (weights,) = product.inputs[1].inputs
    return weights if isinstance(weights, Dequantize) and weights.is_whole(LANES) else None
