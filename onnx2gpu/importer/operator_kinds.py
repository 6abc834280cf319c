"""What operators do to the rounding errors in their inputs.

An operator that is not listed passes errors on as they are, which is the safe assumption.
"""

import enum
from collections.abc import Mapping, Sequence

from onnx2gpu.model import Node


class Need(enum.IntEnum):
    """Why a value cannot do with half precision. A greater need reaches further upstream."""

    NONE = 0
    RANGE = enum.auto()
    """Some of its elements get magnified, so it matters if those underflow."""
    RATIOS = enum.auto()
    """Every element counts alike however small it is, as under a logarithm."""
    DIGITS = enum.auto()
    """Its error counts against 1 however large it is, as for an angle or a position."""


def _named(standard: str, contrib: str = "") -> frozenset[str]:
    return frozenset([*standard.split(), *(f"com.microsoft.{name}" for name in contrib.split())])


POSITIONS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_named("Sin Cos Tan Floor Ceil Round AffineGrid"), (0,)),
    **dict.fromkeys(_named("Mod OneHot"), (0, 1)),
    **dict.fromkeys(_named("QuantizeLinear", "QuantizeLinear"), (0, 1)),
    **dict.fromkeys(_named("GridSample RoiAlign MaxRoiPool Upsample", "GridSample"), (1,)),
    "BitCast": (0,),
    "DeformConv": (2,),
    "Range": (0, 1, 2),
    "Resize": (1, 2),
}
"""The inputs that are angles, coordinates, or rounded to integers."""
LOGARITHMS = _named("Log ReduceLogSum")
FOURIER_TRANSFORMS = _named("DFT STFT")

WEIGHTS: dict[str, tuple[int, ...]] = {
    **dict.fromkeys(_named("MatMul Gemm Einsum", "FusedMatMul TransposeMatMul FusedGemm"), (0, 1)),
    **dict.fromkeys(_named("Conv ConvTranspose DeformConv", "FusedConv NhwcConv Attention"), (1,)),
    **dict.fromkeys(_named("LSTM GRU RNN"), (1, 2)),
    **dict.fromkeys(_named("Attention", "MultiHeadAttention GroupQueryAttention MatMulNBits"), ()),
}
"""For each product, the inputs that may be its weights."""
TABLES = {"Gather": (0,), "com.microsoft.EmbedLayerNormalization": (2, 3, 4)}
"""The inputs that rows are looked up in."""

EXPONENTIALS = _named("Exp Sigmoid Softmax LogSoftmax Softplus ReduceLogSumExp")
ACTIVATIONS = _named(
    "Relu LeakyRelu PRelu Elu Selu Celu Gelu Erf Swish HardSwish Mish Softplus Tanh Sigmoid "
    "HardSigmoid Softmax",
    "Gelu FastGelu BiasGelu QuickGelu",
)
CHANNEL_NORMALIZATIONS = _named(
    "InstanceNormalization GroupNormalization MeanVarianceNormalization", "GroupNorm SkipGroupNorm"
)
NORMALIZATIONS = CHANNEL_NORMALIZATIONS | _named(
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
    "SkipLayerNormalization SkipSimplifiedLayerNormalization EmbedLayerNormalization",
)
MEASURES = _named("Shape Size EyeLike RandomNormalLike RandomUniformLike")
"""Those that read no elements."""
COMPARISONS = _named(
    "Equal Less LessOrEqual Greater GreaterOrEqual IsNaN IsInf Sign ArgMax ArgMin Hardmax NonZero "
    "NonMaxSuppression Multinomial Bernoulli"
)
"""Rounding changes their results only next to a tie."""
MOVES = _named("Identity Cast Reshape Flatten Squeeze Unsqueeze Transpose Expand Tile Slice Split")
ARITHMETIC = _named("Add Sub Mul Div Neg Abs Min Max Clip Reciprocal Sqrt Pow Exp")

_PLACES_OF_EXTREMES = _named("TopK MaxPool Unique")


def absorbs(node: Node, output: str) -> Need:
    """The greatest need of an output that its node meets with inputs in half precision."""
    operator, is_first = node.operator, output == node.outputs[0]
    if operator in MEASURES or operator in COMPARISONS:
        return Need.DIGITS
    if operator in (NORMALIZATIONS if is_first else _PLACES_OF_EXTREMES):
        # Positions do not pass through a normalisation. What comes out of one are a network's
        # features, and the rest of that network may stay in half.
        return Need.DIGITS
    if operator in EXPONENTIALS:
        return Need.RATIOS
    # A product mixes its channels, so that no small one is magnified by itself.
    mixes = operator in WEIGHTS and node.attributes.get("group", 1) == 1
    return Need.RANGE if mixes else Need.NONE


def inputs_at(node: Node, table: Mapping[str, Sequence[int]]) -> list[str]:
    """Those inputs of a node that a table lists for its operator."""
    places = table.get(node.operator, ())
    return [name for place, name in enumerate(node.inputs) if name and place in places]
