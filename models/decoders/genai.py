"""The layout of onnxruntime-genai's builder: fused operators, and the last row's logits."""

import onnx

from models.decoders.builder import EPSILON, INT64, Llama, port


class Genai(Llama):
    def build(self) -> onnx.ModelProto:
        shape, op, int32 = self.shape, self.op, onnx.TensorProto.INT32
        self.inputs += [port("input_ids", INT64, "new"), port("attention_mask", INT64, "all")]
        lengths = op("Cast", op("Sub", op("ReduceSum", "attention_mask", [1]), [1]), to=int32)
        total = op("Cast", op("Gather", op("Shape", "attention_mask"), 1), to=int32)
        tables, stream = self.rotary_tables(), self.embed()
        x = op(
            "SimplifiedLayerNormalization",
            stream,
            self.gain(),
            epsilon=EPSILON,
            axis=-1,
            stash_type=1,
        )
        for layer in range(shape.layers):
            past, present = self.caches(layer, "past", "all")
            packed = self.product(x, shape.width, self.projections(layer))
            x = op(
                "com.microsoft:GroupQueryAttention",
                *(packed, "", "", *past, lengths, total, *tables),
                out=[self.name(), *present],
                num_heads=shape.heads,
                kv_num_heads=shape.kv_heads,
                do_rotary=1,
            )
            x, stream = self._add_and_normalise(self.mix_heads(x, layer), stream)
            x, stream = self._add_and_normalise(self.feed_forward(x, layer), stream)
        self.last_logits(x)
        return self.model(21)

    def _add_and_normalise(self, x: str, skip: str) -> tuple[str, str]:
        normal, total = self.name(), self.name()
        kind = "com.microsoft:SkipSimplifiedLayerNormalization"
        self.op(kind, x, skip, self.gain(), out=[normal, "", "", total], epsilon=EPSILON)
        return normal, total
