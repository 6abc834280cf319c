"""Activations, in forms that neither overflow on huge arguments nor cancel on tiny ones."""

import math

from onnx2gpu.graph.dtypes import is_float
from onnx2gpu.graph.tensor import Tensor, apply, cast, maximum, where
from onnx2gpu.importer.operators.arguments import check_choice, widened
from onnx2gpu.importer.operators.arithmetic import clamp
from onnx2gpu.importer.registry import operator

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715
_SOFTSIGN_SATURATION = 2.0**60
"""Softsign is 1 from here on, and GPUs divide by far larger numbers inaccurately."""


@operator("Relu")
def relu(x: Tensor) -> Tensor:
    return maximum(x, 0)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return where(x < 0, x * alpha, x)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return where(x < 0, x * slope, x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, apply("expm1", x) * alpha, x)


@operator("Selu")
def selu(
    x: Tensor, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Tensor:
    return elu(x, alpha=alpha) * gamma


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return where(x < 0, apply("expm1", x / alpha) * alpha, x)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    return clamp(x * alpha + beta, 0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return x * hard_sigmoid(x, alpha=1 / 6)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return x * apply("sigmoid", x if alpha == 1 else x * alpha)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return relu(x) + apply("log1p", apply("exp", -abs(x)))


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    bounded = clamp(x, -_SOFTSIGN_SATURATION, _SOFTSIGN_SATURATION)
    return bounded / (abs(bounded) + 1)


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return x * apply("tanh", softplus(x))


@operator("Gelu")
def gelu(x: Tensor, *, approximate: str = "none") -> Tensor:
    check_choice("approximate", approximate, ("none", "tanh"))
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y)
        return x * apply("sigmoid", x * (x * x * (_GELU_SLOPE * _GELU_CUBIC) + _GELU_SLOPE))
    return x * ((apply("erf", x * math.sqrt(0.5)) + 1) * 0.5)


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    real = x if is_float(x.dtype) else widened(x)
    return cast(where(real < -lambd, real + bias, where(real > lambd, real - bias, 0)), x.dtype)
