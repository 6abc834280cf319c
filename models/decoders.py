"""Llama-shaped decoders with random weights, laid out as onnxruntime-genai's builder does.

python -m models.decoders OUT.onnx [SIZE [WEIGHTS]]
"""

import sys
import zlib
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

Array = NDArray[Any]


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int

    @property
    def head(self) -> int:
        return self.width // self.heads


SIZES = {
    "tiny": Shape(2, 128, 256, 4, 2, 1024),
    "135m": Shape(30, 576, 1536, 9, 3, 49152),
    "1b": Shape(16, 2048, 8192, 32, 8, 128256),
    "8b": Shape(32, 4096, 14336, 32, 8, 128256),
}
BITS = {"int4": 4, "int8": 8, "fp16": 16}
POSITIONS, BLOCK, EPSILON = 8192, 32, 1e-5

_PERIOD = 200_003
"""Halves repeat after this many, as drawing billions is slow. A prime, so that rows differ."""
_LARGEST_INLINE = 1024


def _random(name: str) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(name.encode()))


def halves(name: str, shape: tuple[int, ...], spread: float = 1) -> Array:
    """Normal values that depend on the name alone."""
    values = _random(name).standard_normal(_PERIOD, np.float32) * spread
    return np.resize(values.astype(np.float16), shape)


def blocks(name: str, rows: int, columns: int, bits: int) -> tuple[Array, Array]:
    """Random codes, and scales that keep a product as large as its input."""
    words = _random(name).bit_generator.random_raw(rows * columns * bits // 64)
    scale = 12**0.5 / (2**bits * columns**0.5)
    # Codes have a mean of minus a half, which scales of both signs cancel.
    signs = _random(f"{name}.signs").integers(2, size=(rows, columns // BLOCK), dtype=bool)
    scales = np.where(signs, np.float16(scale), np.float16(-scale))
    return words.view(np.uint8).reshape(rows, columns // BLOCK, -1), scales


class Builder:
    """A graph that grows node by node, with its large constants in a file beside it."""

    def __init__(self, shape: Shape, bits: int, data: BinaryIO) -> None:
        self.shape, self._bits, self._data = shape, bits, data
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def constant(self, array: Array) -> str:
        name = f"c{len(self.constants)}"
        if array.nbytes < _LARGEST_INLINE:
            self.constants.append(numpy_helper.from_array(array, name))
            return name
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = TensorProto(name=name, dims=array.shape, data_type=dtype, data_location="EXTERNAL")
        file = Path(self._data.name).name
        place = {"location": file, "offset": self._data.tell(), "length": array.nbytes}
        for key, value in place.items():
            tensor.external_data.add(key=key, value=str(value))
        array.tofile(self._data)
        self.constants.append(tensor)
        return name

    def op(self, kind: str, *inputs: Any, out: list[str] | None = None, **attributes: Any) -> str:
        """Add the node "[domain:]type" and name its first output. Other than names, inputs are
        constants."""
        names = [x if isinstance(x, str) else self.constant(np.asarray(x)) for x in inputs]
        out = out or [f"t{len(self.nodes)}"]
        domain, _, kind = kind.rpartition(":")
        name = f"n{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, out, name, domain=domain, **attributes))
        return out[0]

    def product(self, x: str, k: int, parts: dict[str, int], out: list[str] | None = None) -> str:
        """Multiply by the named matrices side by side, each with its number of outputs."""
        if self._bits == 16:
            matrices = [halves(name, (k, n), k**-0.5) for name, n in parts.items()]
            return self.op("MatMul", x, np.hstack(matrices), out=out)
        pairs = [blocks(name, n, k, self._bits) for name, n in parts.items()]
        codes, scales = map(np.concatenate, zip(*pairs, strict=True))
        sizes = {"K": k, "N": len(codes), "bits": self._bits, "block_size": BLOCK}
        return self.op("com.microsoft:MatMulNBits", x, codes, scales, out=out, **sizes)

    def embed(self) -> str:
        table = halves("embedding", (self.shape.vocabulary, self.shape.width))
        return self.op("Gather", table, "input_ids")

    def feed_forward(self, x: str, layer: int) -> str:
        width, inner = self.shape.width, self.shape.inner
        gate, up = (self.product(x, width, {f"{layer}.{name}": inner}) for name in ("gate", "up"))
        x = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.product(x, inner, {f"{layer}.down": width})

    def caches(self, layer: int, before: int | str, after: int | str) -> tuple[list[str], ...]:
        """Declare a layer's keys and values as inputs and as outputs, with these lengths."""
        past = [f"past_key_values.{layer}.{part}" for part in ("key", "value")]
        present = [f"present.{layer}.{part}" for part in ("key", "value")]
        heads, head = self.shape.kv_heads, self.shape.head
        self.inputs += [port(name, TensorProto.FLOAT16, heads, before, head) for name in past]
        self.outputs += [port(name, TensorProto.FLOAT16, heads, after, head) for name in present]
        return past, present

    def model(self, opset: int) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def port(name: str, dtype: int, *dimensions: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, ["batch", *dimensions])


def genai(graph: Builder) -> onnx.ModelProto:
    shape, op = graph.shape, graph.op
    gain = np.ones(shape.width, np.float16)

    def add_and_normalise(x: str, skip: str) -> tuple[str, str]:
        normal, total = f"normal{len(graph.nodes)}", f"total{len(graph.nodes)}"
        kind = "com.microsoft:SkipSimplifiedLayerNormalization"
        op(kind, x, skip, gain, out=[normal, "", "", total], epsilon=EPSILON)
        return normal, total

    graph.inputs += [port("input_ids", TensorProto.INT64, "new")]
    graph.inputs += [port("attention_mask", TensorProto.INT64, "all")]
    graph.outputs += [port("logits", TensorProto.FLOAT16, 1, shape.vocabulary)]
    lengths = op(
        "Cast", op("Sub", op("ReduceSum", "attention_mask", [1]), [1]), to=TensorProto.INT32
    )
    total = op("Cast", op("Gather", op("Shape", "attention_mask"), 1), to=TensorProto.INT32)
    angles = np.outer(np.arange(POSITIONS), 1e4 ** -np.linspace(0, 1, shape.head // 2))
    cos, sin = (graph.constant(f(angles).astype(np.float16)) for f in (np.cos, np.sin))
    stream = graph.embed()
    x = op("SimplifiedLayerNormalization", stream, gain, epsilon=EPSILON, axis=-1, stash_type=1)
    for layer in range(shape.layers):
        past, present = graph.caches(layer, "past", "all")
        narrow = shape.kv_heads * shape.head
        parts = {f"{layer}.q": shape.width, f"{layer}.k": narrow, f"{layer}.v": narrow}
        x = op(
            "com.microsoft:GroupQueryAttention",
            *(graph.product(x, shape.width, parts), "", "", *past, lengths, total, cos, sin),
            out=[f"attended{layer}", *present],
            num_heads=shape.heads,
            kv_num_heads=shape.kv_heads,
            do_rotary=1,
        )
        x = graph.product(x, shape.width, {f"{layer}.o": shape.width})
        x, stream = add_and_normalise(x, stream)
        x, stream = add_and_normalise(graph.feed_forward(x, layer), stream)
    last = op("Slice", x, [-1], [2**62], [1])
    graph.product(last, shape.width, {"head": shape.vocabulary}, ["logits"])
    return graph.model(21)


SPELLINGS = {"genai": genai}


def write(
    path: Path, size: str | Shape = "tiny", weights: str = "int4", spelling: str = "genai"
) -> Path:
    """Save a decoder, with its weights in a file beside it."""
    shape = SIZES[size] if isinstance(size, str) else size
    with path.with_suffix(".data").open("wb") as data:
        model = SPELLINGS[spelling](Builder(shape, BITS[weights], data))
    onnx.save(model, path)
    return path


if __name__ == "__main__":
    write(Path(sys.argv[1]), *sys.argv[2:])
