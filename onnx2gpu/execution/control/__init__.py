"""The operators that the host directs: those that run bodies, and those that keep sequences.

Each is a function like the importer's, but takes a `values.Runner` first, and values as they are.
"""

from collections.abc import Callable
from typing import Any

from onnx2gpu.execution.control import flow, sequences
from onnx2gpu.importer.registry import FIRST_SCAN_WITHOUT_BATCHES
from onnx2gpu.importer.signatures import check_signature
from onnx2gpu.importer.tracer import naming
from onnx2gpu.model import Model, Node, nodes_in

FUNCTIONS: dict[str, Callable[..., Any]] = {
    "If": flow.branch,
    "Loop": flow.loop,
    "Scan": flow.scan,
    "ConcatFromSequence": sequences.concat_from_sequence,
    "SequenceAt": sequences.item_at,
    "SequenceConstruct": sequences.construct,
    "SequenceEmpty": sequences.empty,
    "SequenceErase": sequences.erase,
    "SequenceInsert": sequences.insert,
    "SequenceLength": sequences.length_of,
    "SplitToSequence": sequences.split_to_sequence,
}


def function_of(node: Node) -> Callable[..., Any]:
    if node.operator == "Scan" and node.opset < FIRST_SCAN_WITHOUT_BATCHES:
        return flow.scan_batches
    return FUNCTIONS[node.operator]


def check_signatures(model: Model) -> None:
    """For a model that ONNX's schemas have not checked."""
    for node in nodes_in(model.body):
        if node.operator in FUNCTIONS:
            with naming(node):
                check_signature(node, function_of(node), skipped=1)
