"""The rows of the operator sweep: ONNX nodes, beside the PyTorch that does the same."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.measuring import Array


@dataclass(frozen=True)
class Random:
    """Floats around 0, or with `below`, integers from 0."""

    shape: tuple[int, ...]
    is_weight: bool = False
    scale: float = 1.0
    below: int = 0
    integers: str = "int64"


@dataclass(frozen=True)
class Case:
    nodes: str
    """In ONNX's text format, parted by ";". They read a, b, c and so on, and write y."""
    operands: Sequence[Random | Array]
    """An array is a setting such as axes, which PyTorch is not given."""
    torch: Callable[..., Tensor]
    setup: Callable[..., Sequence[Any]] = lambda *operands: operands
    """Makes the arguments of `torch`, outside the timing."""
    opset: int = 21


def x(*shape: int) -> Random:
    return Random(shape)


def weight(*shape: int, terms: int = 1) -> Random:
    return Random(shape, True, terms**-0.5)


def ints(*values: int) -> Array:
    return np.array(values, np.int64)


def conv(shape: Sequence[int], out: int, size: int, stride: int = 1, groups: int = 1) -> Case:
    rank, depth, pad = len(shape) - 2, shape[1] // groups, (size - 1) // 2
    return Case(
        f"y = Conv<pads={[pad] * 2 * rank}, strides={[stride] * rank}, group={groups}>(a, b)",
        [x(*shape), weight(out, depth, *[size] * rank, terms=depth * size**rank)],
        lambda a, b: getattr(F, f"conv{rank}d")(a, b, None, stride, pad, 1, groups),
    )


def transposed_conv(shape: Sequence[int], out: int, size: int, stride: int) -> Case:
    rank, pad = len(shape) - 2, (size - stride) // 2
    return Case(
        f"y = ConvTranspose<pads={[pad] * 2 * rank}, strides={[stride] * rank}>(a, b)",
        [x(*shape), weight(shape[1], out, *[size] * rank, terms=shape[1])],
        lambda a, b: getattr(F, f"conv_transpose{rank}d")(a, b, None, stride, pad),
    )


def linear(rows: int, depth: int, columns: int) -> Case:
    return Case("y = MatMul(a, b)", [x(rows, depth), weight(depth, columns, terms=depth)], torch.mm)


def reduce(name: str, shape: Sequence[int], *axes: int) -> Case:
    function = {"Sum": torch.sum, "Mean": torch.mean, "Max": torch.amax}[name]
    return Case(f"y = Reduce{name}(a, b)", [x(*shape), ints(*axes)], lambda a: function(a, axes))


def softmax(shape: Sequence[int], axis: int) -> Case:
    return Case(f"y = Softmax<axis={axis}>(a)", [x(*shape)], lambda a: a.softmax(axis))


def layer_norm(rows: int, width: int) -> Case:
    return Case(
        "y = LayerNormalization(a, b, c)",
        [x(rows, width), weight(width), weight(width)],
        lambda a, b, c: F.layer_norm(a, [width], b, c),
    )


def transpose(shape: Sequence[int], *order: int) -> Case:
    nodes = f"y = Transpose<perm={list(order)}>(a)"
    return Case(nodes, [x(*shape)], lambda a: a.permute(order).contiguous())


def resize(shape: Sequence[int], mode: str, *size: int) -> Case:
    torch_mode = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}[mode]
    return Case(
        f'y = Resize<mode="{mode}">(a, , , b)',
        [x(*shape), ints(*shape[:2], *size)],
        lambda a: F.interpolate(a, size, mode=torch_mode),
    )


def gather(shape: Sequence[int], axis: int, count: int) -> Case:
    operands = [x(*shape), Random((count,), below=shape[axis])]
    return Case(f"y = Gather<axis={axis}>(a, b)", operands, lambda a, b: a.index_select(axis, b))


def cumsum(shape: Sequence[int], axis: int) -> Case:
    return Case("y = CumSum(a, b)", [x(*shape), np.array(axis)], lambda a: a.cumsum(axis))


def top_k(shape: Sequence[int], k: int) -> Case:
    return Case("y, i = TopK(a, b)", [x(*shape), ints(k)], lambda a: a.topk(k)[0])


def argmax(shape: Sequence[int], axis: int) -> Case:
    return Case(f"y = ArgMax<axis={axis}>(a)", [x(*shape)], lambda a: a.argmax(axis))


def pool(name: str, shape: Sequence[int], size: int, stride: int) -> Case:
    function = {"Max": F.max_pool2d, "Average": F.avg_pool2d}[name]
    nodes = f"y = {name}Pool<kernel_shape={[size] * 2}, strides={[stride] * 2}>(a)"
    return Case(nodes, [x(*shape)], lambda a: function(a, size, stride))


def attention(heads: int, queries: int, keys: int, width: int, causal: bool = False) -> Case:
    return Case(
        f"y = Attention<is_causal={int(causal)}>(a, b, c)",
        [x(1, heads, length, width) for length in (queries, keys, keys)],
        lambda a, b, c: F.scaled_dot_product_attention(a, b, c, is_causal=causal),
        opset=23,
    )


def recurrent(name: str, steps: int, batch: int, width: int) -> Case:
    gates = {"LSTM": [0, 2, 3, 1], "GRU": [1, 0, 2], "RNN": [0]}[name]  # In PyTorch's order.

    def setup(a: Tensor, *matrices: Tensor) -> tuple[torch.nn.Module, Tensor]:
        cell = getattr(torch.nn, name)(width, width, bias=False).to(a).eval()
        for parameter, matrix in zip(cell.parameters(), matrices, strict=True):
            parameter.copy_(matrix.reshape(-1, width, width)[gates].flatten(0, 1))
        return cell, a

    reset = ", linear_before_reset=1" if name == "GRU" else ""
    matrix = weight(1, len(gates) * width, width, terms=4 * width)
    nodes = f"y = {name}<hidden_size={width}{reset}>(a, b, c)"
    return Case(nodes, [x(steps, batch, width), matrix, matrix], lambda cell, a: cell(a)[0], setup)


def weights_8_bit(rows: int, width: int) -> Case:
    """PyTorch multiplies by weights that were made floats beforehand, here and for 4 bits."""
    codes = Random((width, width), True, below=127, integers="int8")
    return Case(
        "w = DequantizeLinear(b, c); y = MatMul(a, w)",
        [x(rows, width), codes, Random((width,), True, 1e-3)],
        torch.mm,
        lambda a, b, c: (a, b * c),
    )


def weights_4_bit(rows: int, width: int) -> Case:
    def setup(a: Tensor, b: Tensor, c: Tensor) -> tuple[Tensor, Tensor]:
        codes = torch.stack([b & 15, b >> 4], -1).flatten(2).to(c) - 8
        return a, (codes * c[..., None]).flatten(1)

    codes = Random((width, width // 32, 16), True, below=256, integers="uint8")
    return Case(
        f"y = com.microsoft.MatMulNBits<K={width}, N={width}, bits=4, block_size=32>(a, b, c)",
        [x(rows, width), codes, weight(width, width // 32, terms=width)],
        F.linear,
        setup,
    )


MAPS, ODD = (8, 64, 56, 56), (3, 37, 61, 53)
HUGE = (16, 64, 256, 256)
"""256 MiB of float32."""

BANDWIDTH = {
    "256MB relu": Case("y = Relu(a)", [x(*HUGE)], F.relu),
    "256MB add": Case("y = Add(a, b)", [x(*HUGE), x(*HUGE)], torch.add),
    "256MB sum all": reduce("Sum", HUGE, 0, 1, 2, 3),
    "256MB sum rows": reduce("Sum", (8192, 8192), 1),
    "256MB sum columns": reduce("Sum", (8192, 8192), 0),
    "256MB transpose": transpose((8192, 8192), 1, 0),
    "256MB depthwise 3x3": conv(HUGE, 64, 3, groups=64),
    # As it is inside a network.
    "256MB depthwise 3x3 channels-last": Case(
        "t = Transpose<perm=[0, 3, 1, 2]>(a); u = Conv<group=64, pads=[1, 1, 1, 1]>(t, b); "
        "y = Transpose<perm=[0, 2, 3, 1]>(u)",
        [x(HUGE[0], *HUGE[2:], 64), conv(HUGE, 64, 3, groups=64).operands[1]],
        lambda a, b: F.conv2d(a.permute(0, 3, 1, 2), b, padding=1, groups=64).permute(0, 2, 3, 1),
    ),
}

CASES = {
    "add small": Case("y = Add(a, b)", [x(1000), x(1000)], torch.add),
    "mul by channel odd": Case("y = Mul(a, b)", [x(*ODD), x(37, 1, 1)], torch.mul),
    "add outer": Case("y = Add(a, b)", [x(2047, 1), x(1, 2049)], torch.add),
    "gelu": Case("y = Gelu(a)", [x(4096, 3072)], F.gelu),
    "sum all": reduce("Sum", (4_000_037,), 0),
    "sum short rows": reduce("Sum", (500_000, 7), 1),
    "sum long rows": reduce("Sum", (5, 1_000_003), 1),
    "sum few columns": reduce("Sum", (500_000, 7), 0),
    "sum many columns": reduce("Sum", (5, 1_000_003), 0),
    "max channels": reduce("Max", MAPS, 1),
    "mean pixels small": reduce("Mean", (1, 1280, 7, 7), 2, 3),
    "mean pixels odd": reduce("Mean", ODD, 2, 3),
    "mean all but channels": reduce("Mean", MAPS, 0, 2, 3),
    "sum alternate axes": reduce("Sum", ODD, 0, 2),
    "argmax vocabulary": argmax((4, 151_936), 1),
    "argmax channels": argmax((1, 21, 512, 512), 1),
    "softmax small": softmax((1, 1000), 1),
    "softmax rows odd": softmax((12, 197, 197), 2),
    "softmax vocabulary": softmax((4, 151_936), 1),
    "softmax channels": softmax((1, 21, 512, 512), 1),
    "layer norm small": layer_norm(197, 768),
    "layer norm narrow": layer_norm(50_000, 96),
    "instance norm": Case(
        "y = InstanceNormalization(a, b, c)",
        [x(1, 32, 256, 256), weight(32), weight(32)],
        lambda a, b, c: F.instance_norm(a, weight=b, bias=c),
    ),
    "transpose odd": transpose((2047, 2049), 1, 0),
    "transpose to channels-last": transpose(MAPS, 0, 2, 3, 1),
    "transpose 3 channels": transpose((1, 1080, 1920, 3), 0, 3, 1, 2),
    "transpose heads": transpose((8, 512, 12, 64), 0, 2, 1, 3),
    "concat odd": Case(
        "y = Concat<axis=1>(a, b, c)", [x(*ODD)] * 3, lambda *parts: torch.cat(parts, 1)
    ),
    "pad reflect": Case(
        'y = Pad<mode="reflect">(a, b)',
        [x(*MAPS), ints(0, 0, 3, 3, 0, 0, 3, 3)],
        lambda a: F.pad(a, [3] * 4, "reflect"),
    ),
    "slice strided": Case(
        "y = Slice(a, b, c, d, e)",
        [x(*MAPS), ints(1, 1), ints(56, 56), ints(2, 3), ints(2, 2)],
        lambda a: a[..., 1::2, 1::2].contiguous(),
    ),
    "resize nearest": resize(MAPS, "nearest", 112, 112),
    "resize linear odd": resize(ODD, "linear", 150, 131),
    "resize cubic": resize((1, 3, 512, 512), "cubic", 1024, 1024),
    "grid sample": Case(
        "y = GridSample(a, b)",
        [x(1, 32, 128, 128), Random((1, 128, 128, 2), scale=0.5)],
        lambda a, b: F.grid_sample(a, b, align_corners=False),
    ),
    "gather rows": gather((30_522, 384), 0, 4096),
    "gather columns": gather((1024, 4099), 1, 1000),
    "gather elements": Case(
        "y = GatherElements<axis=1>(a, b)",
        [x(1024, 1000), Random((1024, 1000), below=1000)],
        lambda a, b: a.gather(1, b),
    ),
    "scatter add": Case(
        'y = ScatterElements<axis=1, reduction="add">(a, b, c)',
        [x(1024, 1000), Random((1024, 200), below=1000), x(1024, 200)],
        lambda a, b, c: a.scatter_add(1, b, c),
    ),
    "cumsum long": cumsum((1_000_003,), 0),
    "cumsum rows": cumsum((4096, 511), 1),
    "cumsum columns": cumsum((511, 4096), 0),
    "top 5 of rows": top_k((256, 1000), 5),
    "top 50 of vocabulary": top_k((1, 151_936), 50),
    "max pool 3x3": pool("Max", (8, 64, 112, 112), 3, 2),
    "average pool odd": pool("Average", ODD, 5, 1),
    "depthwise 3x3 small": conv((1, 576, 14, 14), 576, 3, groups=576),
    "depthwise 7x7": conv((8, 96, 56, 56), 96, 7, groups=96),
    "depthwise 5x5 odd": conv(ODD, 37, 5, 2, groups=37),
    "conv stem": conv((1, 3, 224, 224), 64, 7, 2),
    "conv 1x1 small": conv((1, 1024, 14, 14), 256, 1),
    "conv 3x3 deep": conv((1, 512, 7, 7), 512, 3),
    "conv 3x3 large": conv((32, 128, 28, 28), 128, 3),
    "conv 3x3 odd": conv(ODD, 51, 3),
    "conv grouped": conv((1, 256, 28, 28), 256, 3, groups=32),
    "conv 1-D": conv((1, 128, 8000), 128, 7),
    "conv 3-D": conv((1, 32, 16, 56, 56), 32, 3),
    "conv transposed": transposed_conv((1, 128, 64, 64), 64, 4, 2),
    "conv transposed 1-D": transposed_conv((1, 256, 500), 128, 16, 8),
    "matmul small": linear(64, 64, 64),
    "matmul odd": linear(197, 771, 1001),
    "matmul large": linear(4096, 4096, 4096),
    "matmul deep": linear(32, 16_384, 32),
    "matmul batched": Case("y = MatMul(a, b)", [x(96, 197, 64), x(96, 64, 197)], torch.bmm),
    "matrix-vector": linear(1, 4096, 4096),
    "attention small": attention(12, 197, 197, 64),
    "attention causal": attention(16, 1024, 1024, 64, causal=True),
    "attention one query": attention(32, 1, 2048, 128),
    "8-bit matrix-vector": weights_8_bit(1, 4096),
    "8-bit matmul": weights_8_bit(256, 2048),
    "4-bit matrix-vector": weights_4_bit(1, 4096),
    "4-bit matmul": weights_4_bit(256, 2048),
    **BANDWIDTH,
    "rnn": recurrent("RNN", 100, 4, 65),
    "gru": recurrent("GRU", 100, 1, 256),
    "lstm small": recurrent("LSTM", 100, 1, 128),
    "lstm large": recurrent("LSTM", 50, 32, 512),
}
