"""What the spellings share: a graph that grows node by node, and the parts of a Llama."""

import itertools
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models.decoders.weights import BLOCK, Array, blocks, halves

POSITIONS, EPSILON = 8192, 1e-5
END = 2**63 - 1
"""How exporters slice to the end."""
BOOL, INT64 = TensorProto.BOOL, TensorProto.INT64
HALF, FLOAT = TensorProto.FLOAT16, TensorProto.FLOAT

_LARGEST_INLINE = 1024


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


def port(name: str, dtype: int, *dimensions: int | str) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, ["batch", *dimensions])


class Graph:
    """Its large constants go straight to the file `data`."""

    def __init__(self, data: BinaryIO) -> None:
        self._data, self._numbers = data, itertools.count()
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[TensorProto] = []
        self.inputs: list[onnx.ValueInfoProto] = []
        self.outputs: list[onnx.ValueInfoProto] = []

    def name(self) -> str:
        return f"t{next(self._numbers)}"

    def constant(self, array: Array) -> str:
        name = self.name()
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

    def literal(self, array: Array) -> str:
        return self.constant(array)

    def op(self, kind: str, *inputs: Any, out: list[str] | None = None, **attributes: Any) -> str:
        """Add the node "[domain:]type", and name its first output. Inputs are names or literals."""
        names = [x if isinstance(x, str) else self.literal(np.asarray(x)) for x in inputs]
        out = out or [self.name()]
        domain, _, kind = kind.rpartition(":")
        name = f"{kind}_{out[0]}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, names, out, name, domain=domain, **attributes))
        return out[0]

    def model(self, opset: int) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "decoder", self.inputs, self.outputs, self.constants)
        opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


class Llama(Graph):
    """Activations are halves. Quantised products are `MatMulNBits`, as ONNX Runtime makes them."""

    def __init__(self, data: BinaryIO, shape: Shape, bits: int) -> None:
        super().__init__(data)
        self.shape, self._bits = shape, bits
        self.frequencies = 1e4 ** -np.linspace(0, 1, shape.head // 2)

    def build(self) -> onnx.ModelProto:
        raise NotImplementedError

    def product(self, x: str, k: int, parts: dict[str, int], out: list[str] | None = None) -> str:
        """Multiply by the named matrices side by side, each with its number of outputs."""
        if self._bits == 16:
            matrices = [halves(name, (k, n), k**-0.5) for name, n in parts.items()]
            return self.op("MatMul", x, self.constant(np.hstack(matrices)), out=out)
        pairs = [blocks(name, n, k, self._bits) for name, n in parts.items()]
        weights = (self.constant(np.concatenate(arrays)) for arrays in zip(*pairs, strict=True))
        sizes = {"K": k, "N": sum(parts.values()), "bits": self._bits, "block_size": BLOCK}
        return self.op("com.microsoft:MatMulNBits", x, *weights, out=out, **sizes)

    def gain(self) -> str:
        return self.constant(np.ones(self.shape.width, np.float16))

    def rotary_tables(self) -> list[str]:
        angles = np.outer(np.arange(POSITIONS), self.frequencies)
        return [self.constant(f(angles).astype(np.float16)) for f in (np.cos, np.sin)]

    def embed(self) -> str:
        table = halves("embedding", (self.shape.vocabulary, self.shape.width))
        return self.op("Gather", self.constant(table), "input_ids")

    def projections(self, layer: int) -> dict[str, int]:
        narrow = self.shape.kv_heads * self.shape.head
        return {f"{layer}.q": self.shape.width, f"{layer}.k": narrow, f"{layer}.v": narrow}

    def project(self, x: str, layer: int) -> list[str]:
        """The queries, keys and values."""
        return [
            self.product(x, self.shape.width, {k: n}) for k, n in self.projections(layer).items()
        ]

    def mix_heads(self, x: str, layer: int) -> str:
        return self.product(x, self.shape.width, {f"{layer}.o": self.shape.width})

    def feed_forward(self, x: str, layer: int) -> str:
        width, inner = self.shape.width, self.shape.inner
        gate, up = (self.product(x, width, {f"{layer}.{name}": inner}) for name in ("gate", "up"))
        x = self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)
        return self.product(x, inner, {f"{layer}.down": width})

    def logits(self, x: str, rows: int | str) -> None:
        self.outputs.insert(0, port("logits", HALF, rows, self.shape.vocabulary))
        self.product(x, self.shape.width, {"head": self.shape.vocabulary}, ["logits"])

    def last_logits(self, x: str) -> None:
        self.logits(self.op("Slice", x, [-1], [END], [1]), 1)

    def caches(self, layer: int, before: str, after: str) -> tuple[list[str], list[str]]:
        """Declare a layer's past and present. In their lengths, "{}" stands for the cache."""
        parts = [f"{layer}.key", f"{layer}.value"]
        heads, head = self.shape.kv_heads, self.shape.head
        for part in parts:
            lengths = [length.format(part.replace(".", "_")) for length in (before, after)]
            self.inputs.append(port(f"past_key_values.{part}", HALF, heads, lengths[0], head))
            self.outputs.append(port(f"present.{part}", HALF, heads, lengths[1], head))
        return [p.name for p in self.inputs[-2:]], [p.name for p in self.outputs[-2:]]
