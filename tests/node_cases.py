"""The node tests that come with ONNX, and how one of them is run."""

import re
import warnings
from functools import cache

import numpy as np
from onnx import TensorProto, numpy_helper
from onnx.backend.test.case.node import collect_testcases

import onnx2gpu

CORE_TYPES = frozenset(
    getattr(TensorProto, name)
    for name in ("FLOAT", "FLOAT16", "BOOL", "INT8", "UINT8", "INT16", "INT32", "INT64")
)
TRAINING_DOMAINS = frozenset({"ai.onnx.preview.training", "ai.onnx.training"})
CONTAINER_OPERATORS = re.compile(r"Sequence.+|SplitToSequence|ConcatFromSequence|Optional.*")
TEXT_AND_RANDOM_OPERATORS = re.compile(r"String.*|RegexFullMatch|Random.*|Bernoulli|Multinomial")
BFLOAT16_TOLERANCE = 2**-6


@cache
def all_cases():
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        return sorted(collect_testcases(None), key=lambda case: case.name)


def nodes(graph):
    """With those of subgraphs."""
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from nodes(attribute.g)


def uses_containers(case):
    return any(CONTAINER_OPERATORS.fullmatch(node.op_type) for node in nodes(case.model.graph))


def is_core(case):
    """Tell whether a case is plain inference on tensors of the common types."""
    graph = case.model.graph
    return (
        all(v.type.tensor_type.elem_type in CORE_TYPES for v in [*graph.input, *graph.output])
        and "training" not in case.name  # Dropout and BatchNormalization in training mode
        and not uses_containers(case)
        and not any(
            node.domain in TRAINING_DOMAINS or TEXT_AND_RANDOM_OPERATORS.fullmatch(node.op_type)
            for node in nodes(graph)
        )
    )


def run_case(case, opener=onnx2gpu.Session):
    """Check shapes, types and values, at the case's own tolerance."""
    session = opener(case.model.SerializeToString())
    for inputs, outputs in case.data_sets:
        got = session.run(None, feed_of(case, inputs))
        _compare(got, _value(list(outputs)), case.rtol, case.atol)


def feed_of(case, inputs):
    return {v.name: _value(x) for v, x in zip(case.model.graph.input, inputs, strict=False)}


def _value(value):
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list):
        return [_value(item) for item in value]
    return None if value is None else np.asarray(value)


def _compare(got, want, rtol, atol):
    if want is None:
        assert got is None, "expected an empty optional"
    elif isinstance(want, list):
        assert len(got) == len(want), f"{len(got)} values, expected {len(want)}"
        for got_item, want_item in zip(got, want, strict=True):
            _compare(got_item, want_item, rtol, atol)
    else:
        assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
        assert got.dtype == want.dtype, f"dtype {got.dtype}, expected {want.dtype}"
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(got, want)
        else:
            rtol = max(rtol, BFLOAT16_TOLERANCE) if want.dtype.name == "bfloat16" else rtol
            np.testing.assert_allclose(got.astype(np.float64), want.astype(np.float64), rtol, atol)
