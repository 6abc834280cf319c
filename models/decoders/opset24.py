"""Standard operators alone: `Attention` over caches of fixed size that `TensorScatter` writes."""

import onnx

from models.decoders.builder import EPSILON, INT64, Llama, port


class Opset24(Llama):
    def build(self) -> onnx.ModelProto:
        op = self.op
        self.inputs += [port(name, INT64, "new") for name in ("input_ids", "position_ids")]
        self.inputs += [port(name, INT64) for name in ("write_indices", "nonpad_kv_seqlen")]
        tables, x = self.rotary_tables(), self.embed()
        for layer in range(self.shape.layers):
            q, k, v = map(self._split_heads, self.project(self._normalise(x), layer))
            q, k = (op("RotaryEmbedding", y, *tables, "position_ids") for y in (q, k))
            pasts, presents = self.caches(layer, "capacity", "capacity")
            for past, new, present in zip(pasts, (k, v), presents, strict=True):
                op("TensorScatter", past, new, "write_indices", out=[present])
            y = op("Attention", q, *presents, "", "", "", "nonpad_kv_seqlen", is_causal=1)
            y = op("Reshape", op("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])
            x = op("Add", x, self.mix_heads(y, layer))
            x = op("Add", x, self.feed_forward(self._normalise(x), layer))
        self.last_logits(self._normalise(x))
        return self.model(24)

    def _normalise(self, x: str) -> str:
        return self.op("RMSNormalization", x, self.gain(), epsilon=EPSILON)

    def _split_heads(self, x: str) -> str:
        heads = self.op("Reshape", x, [0, 0, -1, self.shape.head])
        return self.op("Transpose", heads, perm=[0, 2, 1, 3])
