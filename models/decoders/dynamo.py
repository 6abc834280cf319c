"""What `models.dynamo_export` writes. The length of each cache has a name of its own."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from models.decoders.builder import BOOL, END, FLOAT, HALF, INT64, port
from models.decoders.spelled_out import SpelledOut


class Dynamo(SpelledOut):
    def build(self) -> onnx.ModelProto:
        op = self.op
        self.inputs.append(port("input_ids", INT64, "new"))
        self.inputs.append(helper.make_tensor_value_info("attention_mask", INT64, ["rows", "all"]))
        self.inputs.append(port("position_ids", INT64, "new"))
        self._batch, self._new = self._size("input_ids", 0), self._size("position_ids", 1)
        self._count = op("Squeeze", self._new)
        past = op("Squeeze", self._size("past_key_values.0.key", 2))
        total = op("Add", self._count, past)
        self._total = op("Reshape", total, [-1])
        self._mask, self._waves = self._make_mask(past, total), self._make_waves()
        self._split = self._sizes(self._batch, self._new, [-1], [self.shape.head])
        self._joined = self._sizes(self._batch, self._new, [-1])
        self.layers(self.embed())
        return self.model(20)

    def reciprocal(self, x: str) -> str:
        return self.op("Reciprocal", x)

    def attention(self, x: str, layer: int) -> str:
        op, middle = self.op, [self.shape.head // 2]
        heads = (self._reshape(y, self._split) for y in self.project(x, layer))
        q, k, v = (op("Transpose", y, perm=[0, 2, 1, 3]) for y in heads)
        q, k = (self.rotate(y, self._waves, (middle, middle)) for y in (q, k))
        k, v = self.append(layer, k, v, "past_{}")
        # The exporter knows that the mask is as long as the first layer's keys, and no more.
        keys, mask = self._total, self._mask
        if layer:
            keys = self._length(f"{layer}.key")
            mask = op("Slice", mask, [0], keys, [3], [1])
        k, v = self._repeat(k, keys), self._repeat(v, self._length(f"{layer}.value"))
        scale, zero = np.float16(self.shape.head**-0.25), np.float16(0)
        scores = op("MatMul", op("Mul", q, scale), op("Mul", self._turn(k), scale))
        bias = op("Where", mask, zero, np.finfo(np.float16).min)
        weights = op("Softmax", op("Add", scores, bias), axis=-1)
        y = op("MatMul", op("Where", op("IsNaN", weights), zero, weights), v)
        return self._reshape(op("Transpose", y, perm=[0, 2, 1, 3]), self._joined)

    def _size(self, x: str, axis: int) -> str:
        return self.op("Shape", x, start=axis, end=axis + 1)

    def _sizes(self, *vectors: Any) -> str:
        return self.op("Concat", *vectors, axis=0)

    def _reshape(self, x: str, sizes: Any) -> str:
        return self.op("Reshape", x, sizes, allowzero=1)

    def _length(self, cache: str) -> str:
        past = self.op("Squeeze", self._size(f"past_key_values.{cache}", 2))
        return self.op("Reshape", self.op("Add", self._count, past), [-1])

    def _make_mask(self, past: str, total: str) -> str:
        op = self.op
        keys = op("Range", 0, total, 1)
        trues = op("Cast", op("Expand", np.float32(1), self._new), to=BOOL)
        rows = op("Range", 0, op("Squeeze", self._batch), 1)
        columns = trues, op("Range", past, total, 1), rows
        trues, queries, rows = (self._reshape(x, [-1, 1]) for x in columns)
        causal = op("And", trues, op("LessOrEqual", keys, queries))

        grid = op("Shape", op("Max", rows, keys), start=0)
        places = (op("Unsqueeze", op("Expand", x, grid), [-1]) for x in (rows, keys))
        given = op("Cast", "attention_mask", to=BOOL)
        valid = op("GatherND", given, op("Concat", *places, axis=-1))
        valid = self._reshape(valid, self._sizes(self._batch, [1], self._total))
        sizes = self._sizes(self._batch, [1], self._new, self._total)
        return op("Expand", self._reshape(op("And", causal, valid), sizes), sizes)

    def _make_waves(self) -> list[str]:
        op = self.op
        frequencies = op("Expand", self.frequency_column(), self._sizes(self._batch, [1], [1]))
        angles = self.angles(
            frequencies, op("Cast", op("Unsqueeze", "position_ids", [1]), to=FLOAT)
        )
        waves = (op("Cast", op(kind, angles), to=HALF) for kind in ("Cos", "Sin"))
        return [op("Unsqueeze", wave, [1]) for wave in waves]

    def _repeat(self, x: str, length: str) -> str:
        heads, kv_heads, head = self.shape.heads, self.shape.kv_heads, self.shape.head
        sizes = self._sizes(self._batch, [kv_heads], [heads // kv_heads], length, [head])
        repeated = self.op("Expand", self.op("Unsqueeze", x, [2]), sizes)
        return self._reshape(repeated, self._sizes(self._batch, [heads], length, [head]))

    def _turn(self, k: str) -> str:
        """Swap the last two axes, by way of three."""
        op = self.op
        sizes, bounds = op("Shape", k, start=0), [(-END - 1, -2), (-2, -1), (-1, END)]
        outer, length, head = (op("Slice", sizes, [start], [stop]) for start, stop in bounds)
        turned = op("Transpose", op("Reshape", k, self._sizes([-1], length, head)), perm=[0, 2, 1])
        return op("Reshape", turned, self._sizes(outer, head, length))
