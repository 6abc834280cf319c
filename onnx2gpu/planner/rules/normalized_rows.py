"""A matrix-vector product works out the normalisation of its rows for itself.

Each of its workgroups reads the whole rows anyway, and has time to spare while its weights arrive.
"""

from onnx2gpu.graph.contraction import Packed
from onnx2gpu.graph.dtypes import is_computed_in_float32
from onnx2gpu.graph.movement import Reshape
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.sizes import same
from onnx2gpu.planner.kernels.reduce import revisits_rows
from onnx2gpu.planner.precision import row_errors
from onnx2gpu.planner.rules.rule import Rule, inlined, path_to_anchor
from onnx2gpu.planner.spec import KernelSpec

MAX_ROWS = 2
"""With more, repeating the sums in every workgroup takes longer than a dispatch."""


def pattern(producer: KernelSpec, consumer: KernelSpec) -> bool:
    if (producer.family, consumer.family) != ("reduce", "matvec") or producer.producers:
        return False
    path = path_to_anchor(producer, consumer)
    if not path or len(consumer.anchors) > 1 or path[-2] is not path[-1].inputs[0]:
        return False
    rows, length = path[-2].shape
    return (
        rows <= MAX_ROWS
        and all(isinstance(x, Reshape | Packed) for x in (*producer.chain, *path[1:-1]))
        and revisits_rows(producer)
        and all(
            isinstance(x, Reduce)
            and (x.combiner, x.axes) == ("add", (x.rank - 1,))
            and same(x.inputs[0].shape[-1], length)
            and is_computed_in_float32(x.dtype)
            for x in producer.anchors
        )
        and row_errors(producer.body, producer.operands) is None
    )


RULE = Rule(
    pattern, lambda producer, consumer: inlined(producer, consumer, "matvec"), recomputes=True
)
