"""Whisper's decoder as optimum merges it, in float32: an `If` around two copies of the model.

The first call fills the caches, that of cross-attention too. Later calls take the other branch,
which returns that cache as empty tensors.
"""

from collections.abc import Sequence
from typing import BinaryIO

import numpy as np
import onnx
from onnx import helper

from models.decoders.builder import BOOL, EPSILON, FLOAT, INT64, Shape, port
from models.decoders.torchscript import Traced
from models.decoders.weights import halves

POSITIONS, FRAMES = 448, 1500


class Whisper(Traced):
    def __init__(self, data: BinaryIO, shape: Shape) -> None:
        super().__init__(data)
        self.shape = shape
        self._weights: dict[str, str] = {}

    def build(self) -> onnx.ModelProto:
        shape = self.shape
        self.inputs.append(port("input_ids", INT64, "new"))
        self.inputs.append(port("encoder_hidden_states", FLOAT, "frames", shape.width))
        self.outputs.append(port("logits", FLOAT, "new", shape.vocabulary))
        lengths = {"decoder": ("past", "past + new"), "encoder": ("frames", "frames")}
        for layer in range(shape.layers):
            for kind, (before, after) in lengths.items():
                for part in (f"{layer}.{kind}.key", f"{layer}.{kind}.value"):
                    past, present = f"past_key_values.{part}", f"present.{part}"
                    self.inputs.append(port(past, FLOAT, shape.heads, before, shape.head))
                    self.outputs.append(port(present, FLOAT, shape.heads, after, shape.head))
        self.inputs.append(helper.make_tensor_value_info("use_cache_branch", BOOL, [1]))
        branches = {"else_branch": self._branch(False), "then_branch": self._branch(True)}
        self.op("If", "use_cache_branch", out=[output.name for output in self.outputs], **branches)
        return self.model(18)

    def _branch(self, has_past: bool) -> onnx.GraphProto:
        op, shape = self.op, self.shape
        table = self._weight("embedding", shape.vocabulary, shape.width)
        x, mask = self._embed(table, has_past)
        for layer in range(shape.layers):
            for kind, seen in (("decoder", mask), ("encoder", None)):
                x = op("Add", x, self._attention(x, f"{layer}.{kind}", seen, has_past))
            y = self._linear(
                self._normalise(x, f"{layer}"), f"{layer}.up", shape.width, shape.inner
            )
            gate = op("Add", op("Erf", op("Div", y, np.float32(2**0.5))), np.float32(1))
            y = op("Mul", op("Mul", y, gate), np.float32(0.5))
            x = op("Add", x, self._linear(y, f"{layer}.down", shape.inner, shape.width))
        op("MatMul", self._normalise(x, "last"), op("Transpose", table), out=["logits"])
        nodes, self.nodes = self.nodes, []
        return helper.make_graph(nodes, "with_past" if has_past else "no_past", [], self.outputs)

    def _embed(self, table: str, has_past: bool) -> tuple[str, str]:
        """The tokens with their positions added, and the causal mask."""
        op = self.op
        batch, count = self.size("input_ids", 0), self.size("input_ids", 1)
        x = op("Gather", table, self.reshape("input_ids", -1, count))
        past = self.size("past_key_values.0.decoder.key", 2) if has_past else 0
        positions = self.arange(past, op("Add", past, count) if has_past else count)
        row = self.unsqueeze(positions, 0)
        rows = op(
            "Tile", op("Expand", row, self.ones_like(self.sizes(batch, 1))), self.sizes(batch, 1)
        )
        learned = op("Gather", self._weight("positions", POSITIONS, self.shape.width), rows, axis=0)
        new = self.size(positions, 0)
        total = op("Add", past, new) if has_past else new
        keys = self.unsqueeze(self.arange(0, total), 0, 1, 2)
        causal = op("LessOrEqual", keys, self.unsqueeze(row, 1, 3))
        mask = self.expand(causal, self.size(x, 0), -1, new, total)
        return op("Add", x, op("Cast", learned, to=FLOAT)), mask

    def _attention(self, x: str, name: str, mask: str | None, has_past: bool) -> str:
        """Self-attention if there is a mask, and cross-attention otherwise."""
        op, width, head = self.op, self.shape.width, self.shape.head
        x = self._normalise(x, name)
        batch, new = self.size(x, 0), self.size(x, 1)
        q = op("Mul", self._linear(x, f"{name}.q", width, width), np.float32(head**-0.5))
        q = self.swap_heads(self.reshape(q, batch, new, -1, head))
        pasts, presents = (
            [f"{prefix}.{name}.{part}" for part in ("key", "value")]
            for prefix in ("past_key_values", "present")
        )
        k, v = presents
        if not has_past:
            projected = self._project(x if mask else "encoder_hidden_states", name, batch)
            for y, present in zip(projected, presents, strict=True):
                self.swap_heads(y, [present])
            turned = op("Transpose", projected[0], perm=[0, 2, 3, 1])
        else:
            if mask:
                for y, past, present in zip(
                    self._project(x, name, batch), pasts, presents, strict=True
                ):
                    op("Concat", past, self.swap_heads(y), out=[present], axis=-2)
            else:
                k, v = pasts
                empty = np.zeros((0, self.shape.heads, 1, head), np.float32)
                for present in presents:
                    op("Constant", out=[present], value=onnx.numpy_helper.from_array(empty))
            turned = op("Transpose", k, perm=[0, 1, 3, 2])
        y = self.attend(q, turned, v, mask and self.cut(mask, k), np.float32(1))
        return self._linear(
            self.reshape(self.swap_heads(y), batch, new, -1), f"{name}.o", width, width
        )

    def _project(self, x: str, name: str, batch: str) -> Sequence[str]:
        width = self.shape.width
        k = self.op("MatMul", x, self._weight(f"{name}.k", width, width, spread=width**-0.5))
        v = self._linear(x, f"{name}.v", width, width)
        return [self.reshape(y, batch, -1, self.shape.heads, self.shape.head) for y in (k, v)]

    def _linear(self, x: str, name: str, k: int, n: int) -> str:
        product = self.op("MatMul", x, self._weight(name, k, n, spread=k**-0.5))
        return self.op("Add", self._weight(f"{name}.bias", n, spread=0.1), product)

    def _normalise(self, x: str, name: str) -> str:
        gain, bias = (
            self._weight(f"{name}.{part}", self.shape.width) for part in ("gain", "shift")
        )
        return self.op("LayerNormalization", x, gain, bias, axis=-1, epsilon=EPSILON)

    def _weight(self, name: str, *shape: int, spread: float = 1) -> str:
        """Both branches read it from the outer graph."""
        if name not in self._weights:
            self._weights[name] = self.constant(halves(name, shape, spread).astype(np.float32))
        return self._weights[name]
