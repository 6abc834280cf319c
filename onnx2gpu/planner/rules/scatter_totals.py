"""A scatter that combines its updates writes their running totals straight into place."""

from onnx2gpu.graph.tensor import Elementwise
from onnx2gpu.planner.rules.rule import Rule, inlined, path_to_anchor
from onnx2gpu.planner.spec import KernelSpec


def pattern(producer: KernelSpec, consumer: KernelSpec) -> bool:
    if (producer.family, consumer.family) != ("scan", "overwrite"):
        return False
    match path_to_anchor(producer, consumer):
        case [_, Elementwise() as updates, scatter]:
            return scatter.inputs[2] is updates
    return False


RULE = Rule(pattern, lambda producer, consumer: inlined(producer, consumer, "overwrite totals"))
