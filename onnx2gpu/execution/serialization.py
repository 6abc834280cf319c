"""Segments to bytes and back. A file holds numbers, text and a few classes' names, and no code."""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

import numpy as np

from onnx2gpu.codegen.executable import Executable
from onnx2gpu.execution import segment
from onnx2gpu.execution.fixed import Step
from onnx2gpu.execution.signature import Signature
from onnx2gpu.graph import formulas
from onnx2gpu.graph.folding import Recipe
from onnx2gpu.graph.size_arithmetic import ScalarFunction
from onnx2gpu.planner.memory import Arena
from onnx2gpu.planner.storage import Layout, SlicedLayout
from onnx2gpu.planner.weights import Packing
from onnx2gpu_runtime import plan

_RECORDS: dict[str, Any] = {
    kind.__qualname__: kind
    for kind in (
        *(segment.Segment, segment.Output, segment.Argument, segment.Fixed, segment.Evaluated),
        *(formulas.Formulas, formulas.Definition, formulas.Guard, ScalarFunction),
        *(plan.Plan, plan.Buffer, plan.Weight, plan.Dispatch, plan.Binding, plan.Shader),
        plan.Caches,
        *(Executable, Arena, Signature, Step, Recipe, Packing, Layout, SlicedLayout),
    )
}
"""The dataclasses and named tuples that a segment is made of."""
_AS_THEY_ARE = {int, float, str, bool, type(None)}
_QUICKEST = 1


class Codec:
    """Sequences are JSON lists, and come back as tuples. Anything else is `{kind: contents}`.

    A record that appears again is a number, and so is one of the model's own arrays.
    """

    def __init__(self, model_arrays: Sequence[object]) -> None:
        self._arrays = model_arrays
        self._array_numbers = {id(array): number for number, array in enumerate(model_arrays)}

    def encode(self, value: object) -> bytes:
        return zlib.compress(json.dumps(self._plain(value, {})).encode(), _QUICKEST)

    def decode(self, data: bytes) -> Any:
        return self._revived(json.loads(zlib.decompress(data)), [])

    def _plain(self, value: Any, records: dict[int, int]) -> Any:
        kind: Any = type(value)
        if kind in _AS_THEY_ARE:
            return value
        if kind is tuple or kind is list:
            return [x if type(x) is int else self._plain(x, records) for x in value]
        if id(value) in records:
            return {"again": records[id(value)]}
        if kind in _RECORDS.values():
            names = [x.name for x in fields(value)] if is_dataclass(kind) else kind._fields
            contents = {name: self._plain(getattr(value, name), records) for name in names}
            records[id(value)] = len(records)
            return {kind.__name__: contents}
        match value:
            case _ if id(value) in self._array_numbers:
                return {"weight": self._array_numbers[id(value)]}
            case dict():
                return {"dict": self._plain(list(value.items()), records)}
            case frozenset():
                return {"set": sorted(value)}
            case Enum():
                return {"role": value.name}
            case np.dtype():
                return {"dtype": value.name}
            case np.generic():
                return value.item()
            case np.ndarray():
                text = base64.b64encode(value.tobytes()).decode()
                return {"array": [value.dtype.name, value.shape, text]}
        assert formulas.FUNCTIONS[value.__name__] is value
        return {"function": value.__name__}

    def _revived(self, value: Any, records: list[Any]) -> Any:
        if type(value) is list:
            return tuple([x if type(x) is int else self._revived(x, records) for x in value])
        if type(value) is not dict:
            return value
        ((kind, contents),) = value.items()
        match kind:
            case "again":
                return records[contents]
            case "weight":
                return self._arrays[contents]
            case "dict":
                return dict(self._revived(contents, records))
            case "set":
                return frozenset(contents)
            case "role":
                return plan.Role[contents]
            case "dtype":
                return np.dtype(contents)
            case "array":
                dtype, shape, text = contents
                return np.frombuffer(base64.b64decode(text), dtype).reshape(shape)
            case "function":
                return formulas.FUNCTIONS[contents]
        record = _RECORDS[kind](**{k: self._revived(x, records) for k, x in contents.items()})
        records.append(record)
        return record
