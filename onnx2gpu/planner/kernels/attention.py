"""Flash attention: two products and their softmax, without storing the scores."""

from collections.abc import Sequence

from onnx2gpu.graph.contraction import MatMul
from onnx2gpu.graph.sizes import ceil_div, hint, product, round_up
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.costs.attention import Problem, candidates
from onnx2gpu.planner.fusion.attention import attention_engine
from onnx2gpu.planner.kernels import matmul
from onnx2gpu.planner.kernels.family import Ranked
from onnx2gpu.planner.mma.engine import Engine
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.spec import KernelSpec

place = matmul.place


def engine(anchors: Sequence[Tensor], nodes: Sequence[str], options: Options) -> Engine | None:
    scores, *_, result = anchors
    assert isinstance(scores, MatMul) and isinstance(result, MatMul)
    return attention_engine(scores, result, options)


def rank(spec: KernelSpec) -> Ranked:
    scores, *_, result = spec.anchors
    assert spec.engine
    *batch, queries, keys = scores.shape
    blocks = hint(ceil_div(keys, spec.engine.depth))
    width = round_up(int(result.shape[-1]), spec.engine.columns)
    problem = Problem(hint(product(batch)), hint(queries), blocks, width, spec.engine)
    return Ranked(problem, candidates(problem, spec.options.target))
