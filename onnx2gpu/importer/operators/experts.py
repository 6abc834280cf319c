"""Mixtures of experts. A token goes through its k best experts, and no other's weights are read."""

from collections.abc import Callable
from dataclasses import dataclass
from operator import add
from typing import Any, NamedTuple

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import INT32, UINT8, is_float
from onnx2gpu.graph.movement import (
    iota,
    lookup,
    move_axis,
    narrow,
    reshape,
    take,
    take_along,
    unsqueeze,
)
from onnx2gpu.graph.reduction import reduce, softmax
from onnx2gpu.graph.scan import cumulate
from onnx2gpu.graph.scattering import last_writer
from onnx2gpu.graph.sizes import Size, ceil_div, product
from onnx2gpu.graph.sorting import arg_sort
from onnx2gpu.graph.tensor import Tensor, cast, constant, equal, full, maximum, where
from onnx2gpu.importer.operators.activations import gelu, relu, swish
from onnx2gpu.importer.operators.arguments import check_choice, check_least, check_rank, widened
from onnx2gpu.importer.operators.arithmetic import clamp
from onnx2gpu.importer.operators.packed import unpack, unpack_padded
from onnx2gpu.importer.operators.quantization import dequantize
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

_BLOCK_ROWS = 32
"""Tokens that share one reading of an expert's weights, once they are grouped."""
_ROUTES_WORTH_GROUPING = 2
"""For each expert. With fewer, the groups would be mostly padding."""

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": relu,
    "relu2": lambda x: relu(x) * x,
    "gelu": lambda x: gelu(x, approximate="tanh"),
    "silu": swish,
    "identity": lambda x: x,
}


class Linear(NamedTuple):
    """One layer of all the experts."""

    weights: Tensor
    """[experts, outputs, inputs]."""
    bias: Tensor | None

    def __call__(self, blocks: Tensor, experts: Tensor) -> Tensor:
        """Multiply each block of [blocks, rows, inputs] by the weights of its expert."""
        y = matmul(blocks, move_axis(take(self.weights, experts, 0), -1, -2))
        if self.bias is None:
            return y
        return y + unsqueeze(take(reshape(self.bias, self.weights.shape[:2]), experts, 0), 1)


@dataclass(frozen=True, kw_only=True)
class Mixture:
    """The attributes that MoE and QMoE share, and what both do once they have their layers."""

    k: int = 1
    normalize_routing_weights: int = 0
    use_sparse_mixer: int = 0
    activation_type: str = "relu"
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_fusion: int = 0
    swiglu_limit: float | None = None
    swiglu_limit_after_activation: int = 0

    def __post_init__(self) -> None:
        if self.use_sparse_mixer:
            raise UnsupportedError("use_sparse_mixer is not supported")
        if self.swiglu_limit_after_activation:
            raise UnsupportedError("swiglu_limit_after_activation is not supported")
        check_least(1, k=self.k)
        check_choice("activation_type", self.activation_type, [*_ACTIVATIONS, "swiglu", "geglu"])
        check_choice("swiglu_fusion", self.swiglu_fusion, range(3))

    def __call__(
        self,
        x: Tensor,
        router_probs: Tensor,
        router_weights: Tensor | None,
        fc1: Linear,
        fc2: Linear,
        fc3: Linear | None,
    ) -> Tensor:
        def network(blocks: Tensor, experts: Tensor) -> Tensor:
            up = None if fc3 is None else fc3(blocks, experts)
            return fc2(self._activated(fc1(blocks, experts), up), experts)

        tokens = reshape(x, [product(x.shape[:-1]), x.shape[-1]])
        count = fc1.weights.shape[0]
        for scores in (router_probs, router_weights):
            if scores is not None and scores.shape != (tokens.shape[0], count):
                wanted = f"{tokens.shape[0]} tokens and {count} experts"
                raise ModelError(f"routing scores of {list(scores.shape)} do not fit {wanted}")
        if x.is_empty:
            return full(x.shape, 0, x.dtype)
        normalize = self.normalize_routing_weights == 1
        chosen, shares = _route(router_probs, router_weights, self.k, normalize)
        results = _through_experts(network, tokens, chosen, count)
        mixed = reduce("add", widened(results) * unsqueeze(shares, -1), [1])
        return reshape(cast(mixed, x.dtype), x.shape)

    def _activated(self, gate: Tensor, up: Tensor | None) -> Tensor:
        """The activated gate multiplies `up`. With `swiglu_fusion`, `gate` holds both."""
        if self.activation_type in _ACTIVATIONS:
            gate = _ACTIVATIONS[self.activation_type](gate)
            return gate if up is None else gate * up
        if self.swiglu_fusion:
            gate, up = _halves(gate, interleaved=self.swiglu_fusion == 1)
        if up is None:
            raise ModelError(f"{self.activation_type} needs swiglu_fusion or fc3_experts_weights")
        if self.activation_type == "geglu":
            return _ACTIVATIONS["gelu"](gate) * up
        if (limit := self.swiglu_limit) is not None:
            gate, up = clamp(gate, None, limit), clamp(up, -limit, limit)
        return swish(gate, alpha=self.activation_alpha) * (up + self.activation_beta)


def _halves(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    if interleaved:
        return narrow(x, -1, 0, half, 2), narrow(x, -1, 1, half, 2)
    return narrow(x, -1, 0, half), narrow(x, -1, half, half)


def _route(
    scores: Tensor, weights: Tensor | None, k: int, normalize: bool
) -> tuple[Tensor, Tensor]:
    """For each token, its k experts and the share of each in the result."""
    count = scores.shape[1]
    if k > count:
        raise ModelError(f"cannot choose k = {k} of {count} experts")
    # Of equal scores, ONNX Runtime takes the last.
    chosen = count - 1 - arg_sort(narrow(scores, 1, count - 1, count, -1), 1, k, descending=True)
    if weights is None and normalize:
        return chosen, softmax(widened(take_along(scores, chosen, 1)), [1])
    weights = softmax(widened(scores), [1]) if weights is None else widened(weights)
    shares = take_along(weights, chosen, 1)
    if not normalize:
        return chosen, shares
    total = reduce("add", shares, [1])
    return chosen, where(equal(total, 0), 0, shares / total)


def _through_experts(
    network: Callable[[Tensor, Tensor], Tensor], tokens: Tensor, chosen: Tensor, count: Size
) -> Tensor:
    """Give [tokens, k, hidden]. A route is one token's way through one of its experts."""
    routes, k, width = chosen.size, chosen.shape[1], tokens.shape[1]
    experts = reshape(chosen, [routes])
    if routes <= _ROUTES_WORTH_GROUPING * count:
        rows = take(tokens, iota(routes, INT32, trailing=1) / k, 0)
        return reshape(network(rows, experts), [*chosen.shape, width])
    blocks = routes // _BLOCK_ROWS + count  # each expert may leave one block partly filled
    slots = _slots(experts, count)
    # Slots that stay empty repeat the first route, and their results are dropped.
    sources = reshape(
        maximum(last_writer(slots, 0, blocks * _BLOCK_ROWS), 0), [blocks, _BLOCK_ROWS]
    )
    results = network(take(tokens, sources / k, 0), take(experts, take(sources, constant(0), 1), 0))
    return take(reshape(results, [blocks * _BLOCK_ROWS, width]), reshape(slots, chosen.shape), 0)


def _slots(experts: Tensor, count: Size) -> Tensor:
    """A row for each route, in order of experts, each of which starts a new block."""
    routes = experts.shape[0]
    arrivals = cumulate(add, cast(equal(iota(count, INT32, trailing=1), experts), INT32), 1)
    totals = reshape(narrow(arrivals, 1, routes - 1, 1), [count])
    padded = (totals + (_BLOCK_ROWS - 1)) / _BLOCK_ROWS * _BLOCK_ROWS
    starts = cumulate(add, padded, 0) - padded
    return take(starts, experts, 0) + lookup(arrivals, [experts, 0], [routes]) - 1


def _matrices(name: str, stored: Tensor, rows: Size, columns: Size) -> Tensor:
    """As [experts, rows, columns], one of which is -1. Older files name the last two in reverse."""
    known = rows if columns == -1 else columns
    if stored.rank != 3 or stored.is_empty or known < 1 or product(stored.shape[1:]) % known:
        raise ModelError(f"{name} of {list(stored.shape)} do not fit the hidden size")
    return reshape(stored, [stored.shape[0], rows, columns])


def _check_tokens(x: Tensor) -> None:
    if not is_float(x.dtype):
        raise ModelError(f"tokens must be floats, not {x.dtype}")
    check_rank(x, 2)


@operator("com.microsoft.MoE", like=Mixture)
def mixture_of_experts(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_bias: Tensor | None,
    fc2_weights: Tensor,
    fc2_bias: Tensor | None = None,
    fc3_weights: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    **attributes: Any,
) -> Tensor:
    _check_tokens(x)
    hidden, fc3 = x.shape[-1], None
    fc1 = Linear(_matrices("fc1's weights", fc1_weights, -1, hidden), fc1_bias)
    fc2 = Linear(_matrices("fc2's weights", fc2_weights, hidden, -1), fc2_bias)
    if fc3_weights is not None:
        fc3 = Linear(_matrices("fc3's weights", fc3_weights, -1, hidden), fc3_bias)
    return Mixture(**attributes)(x, router_probs, None, fc1, fc2, fc3)


@operator("com.microsoft.QMoE", like=Mixture)
def quantized_mixture_of_experts(
    x: Tensor,
    router_probs: Tensor,
    fc1_weights: Tensor,
    fc1_scales: Tensor,
    fc1_bias: Tensor | None,
    fc2_weights: Tensor,
    fc2_scales: Tensor,
    fc2_bias: Tensor | None = None,
    fc3_weights: Tensor | None = None,
    fc3_scales: Tensor | None = None,
    fc3_bias: Tensor | None = None,
    fc1_zero_points: Tensor | None = None,
    fc2_zero_points: Tensor | None = None,
    fc3_zero_points: Tensor | None = None,
    router_weights: Tensor | None = None,
    *float_scales: Tensor | None,  # of the other values of quant_type
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int = 0,
    fc2_expert_weight_bits: int = 0,
    fc3_expert_weight_bits: int = 0,
    block_size: int = 0,
    quant_type: str = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,  # allows a loss of accuracy, and demands none
    **attributes: Any,
) -> Tensor:
    if quant_type != "int" or weights_prepacked == 1:
        raise UnsupportedError("the weights must be integers, in the portable layout")
    bits1, bits2, bits3 = widths = [
        bits or expert_weight_bits
        for bits in (fc1_expert_weight_bits, fc2_expert_weight_bits, fc3_expert_weight_bits)
    ]
    if not {*widths} <= {2, 4, 8}:
        raise UnsupportedError("the weights must have 2, 4 or 8 bits")
    mixture = Mixture(**attributes)
    if router_weights is None and mixture.normalize_routing_weights != 1:
        # The schema then leaves the shares as they are, but ONNX Runtime's CPU kernel does not.
        raise UnsupportedError(
            "normalize_routing_weights=0 is not supported without router_weights"
        )
    _check_tokens(x)
    hidden, fc3 = x.shape[-1], None

    def layer(
        stored: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, ends: bool = False
    ) -> Tensor:
        if stored.dtype != UINT8:
            raise ModelError(f"the weights must be bytes, not {stored.dtype}")
        shape = (hidden, -1) if ends else (-1, hidden * bits // 8)
        codes = unpack(_matrices("weights", stored, *shape), bits)
        return cast(_dequantized(codes, scales, zeros, bits, block_size), x.dtype)

    fc1 = Linear(layer(fc1_weights, fc1_scales, fc1_zero_points, bits1), fc1_bias)
    fc2 = Linear(layer(fc2_weights, fc2_scales, fc2_zero_points, bits2, ends=True), fc2_bias)
    if fc3_weights is not None:
        if fc3_scales is None:
            raise ModelError("fc3_experts_weights need fc3_scales")
        weights = layer(fc3_weights, fc3_scales, fc3_zero_points, bits3)
        fc3 = Linear(weights, fc3_bias)
    return mixture(x, router_probs, router_weights, fc1, fc2, fc3)


def _dequantized(
    codes: Tensor, scales: Tensor, zero_points: Tensor | None, bits: int, block_size: int
) -> Tensor:
    """A row has one scale and zero point, or one for each block."""
    check_rank(scales, 2)
    block_size = block_size if block_size > 0 and scales.rank == 3 else int(codes.shape[2])
    blocks = *codes.shape[:2], ceil_div(codes.shape[2], block_size)
    zero = constant(1 << (bits - 1), UINT8)
    if zero_points is not None:
        if zero_points.dtype != UINT8 or zero_points.rank != scales.rank:
            raise ModelError("zero points must be bytes, with as many axes as the scales")
        zero = reshape(unpack_padded(zero_points, bits, scales.shape[-1]), blocks)
    return dequantize(codes, reshape(scales, blocks), zero, axis=2, block_size=block_size)
