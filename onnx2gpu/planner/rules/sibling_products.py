"""Two matrix-vector products of the same rows share a kernel if one's epilogue reads the other.

So it is with the gate and the up projection of a transformer's feed-forward block.
"""

from onnx2gpu.graph.contraction import MatVec
from onnx2gpu.graph.movement import Reshape
from onnx2gpu.graph.sizes import same, same_shape
from onnx2gpu.graph.tensor import Elementwise
from onnx2gpu.planner.rules.rule import Rule, inlined
from onnx2gpu.planner.spec import KernelSpec


def pattern(producer: KernelSpec, consumer: KernelSpec) -> bool:
    if (producer.family, consumer.family) != ("matvec", "matvec"):
        return False
    products = [x for y in (producer, consumer) for x in y.anchors if isinstance(x, MatVec)]
    if len(products) != 2 or producer.anchors[:-1] != consumer.anchors[:-1]:
        return False
    first, second = products
    return (
        first.inputs[0].inputs == second.inputs[0].inputs
        and same_shape(first.shape, second.shape)
        and all(isinstance(x, Reshape) for x in (*producer.chain, *consumer.chain))
        and _keeps_its_order(producer, consumer)
    )


def _keeps_its_order(producer: KernelSpec, consumer: KernelSpec) -> bool:
    """Whether each element of the consumer's result depends on the same one of the producer's."""
    reached = {producer.result}
    for x in consumer.body:
        if not reached.isdisjoint(x.inputs):
            if not isinstance(x, Elementwise | Reshape) or not same(x.size, producer.result.size):
                return False
            reached.add(x)
    return True


RULE = Rule(pattern, lambda producer, consumer: inlined(producer, consumer, "matvec"))
