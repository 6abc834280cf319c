"""optimum's export: Concat caches, repeated heads, and a mask and rotary that are spelled out.

These are the nodes of its float32 export, on halves.
"""

import numpy as np
import onnx
from onnx import numpy_helper

from models.decoders.builder import BOOL, FLOAT, HALF, INT64, port
from models.decoders.spelled_out import SpelledOut
from models.decoders.torchscript import Traced


class Optimum(Traced, SpelledOut):
    def build(self) -> onnx.ModelProto:
        self.inputs.append(port("input_ids", INT64, "new"))
        self.inputs.append(port("attention_mask", INT64, "past + new"))
        self.inputs.append(port("position_ids", INT64, "new"))
        x = self.embed()
        self._mask, self._waves = self._make_mask(x), self._make_waves()
        self.layers(x)
        return self.model(18)

    def reciprocal(self, x: str) -> str:
        return self.op("Div", np.float32(1), x)

    def attention(self, x: str, layer: int) -> str:
        rows, head = (self.size(x, 0), self.size(x, 1)), self.shape.head
        q, k, v = (
            self.swap_heads(self.reshape(y, *rows, -1, head)) for y in self.project(x, layer)
        )
        q, k = (self.rotate(y, self._waves, self._middles(y)) for y in (q, k))
        k, v = map(self._repeat, self.append(layer, k, v, "past"))
        turned = self.op("Transpose", k, perm=[0, 1, 3, 2])
        y = self.attend(q, turned, v, self.cut(self._mask, k), np.float16(head**-0.25))
        return self.reshape(self.swap_heads(y), *rows, -1)

    def _make_mask(self, x: str) -> str:
        op = self.op
        past, batch = self.size("past_key_values.0.key", 2), self.size(x, 0)
        queries = self.arange(past, op("Add", past, self.size(x, 1)))
        new = self.size(queries, 0)
        total = op("Add", past, new)
        keys = self.unsqueeze(self.arange(0, total), 0, 1, 2)
        true = numpy_helper.from_array(np.ones(1, bool))
        causal = op("Cast", op("LessOrEqual", keys, self.unsqueeze(queries, 0, 1, 3)), to=BOOL)
        causal = op("And", op("ConstantOfShape", np.zeros(0, np.int64), value=true), causal)

        given = op("Cast", "attention_mask", to=BOOL)
        rows = self.unsqueeze(self.arange(0, batch), 1, 2, 3)
        places = op("Add", keys, op("Mul", rows, op("Gather", op("Shape", given), [1], axis=0)))
        valid = op("Reshape", op("Gather", op("Flatten", given, axis=2), places, axis=0), [-1])
        valid = op("Reshape", valid, op("Concat", op("Shape", places), axis=0))
        return self.expand(op("And", causal, op("Cast", valid, to=BOOL)), batch, -1, new, total)

    def _make_waves(self) -> list[str]:
        op = self.op
        frequencies = self.expand(self.frequency_column(), self.size("position_ids", 0), -1, 1)
        factors = frequencies, self.unsqueeze("position_ids", 1)
        angles = self.angles(*(op("Cast", op("Cast", x, to=FLOAT), to=FLOAT) for x in factors))
        waves = (op("Mul", op(kind, angles), np.float32(1)) for kind in ("Cos", "Sin"))
        return [self.unsqueeze(op("Cast", wave, to=HALF), 1) for wave in waves]

    def _middles(self, x: str) -> tuple[str, str]:
        op = self.op
        middle = op("Cast", op("Cast", op("Div", self.size(x, 3), 2), to=INT64), to=INT64)
        return self.unsqueeze(middle, 0), self.unsqueeze(middle, 0)

    def _repeat(self, x: str) -> str:
        group = self.shape.heads // self.shape.kv_heads
        batch, heads, length, head = (self.size(x, axis) for axis in range(4))
        repeated = self.expand(self.unsqueeze(x, 2), batch, heads, group, length, head)
        return self.reshape(repeated, batch, self.op("Mul", heads, group), length, head)
