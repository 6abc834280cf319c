"""Computes on 8-bit codes what a model spells with their decoded values.

Matrix units multiply codes as they are, and the epilogue takes the zero points out:

    sum((a - za) * (b - zb)) = sum(a * b) - za * sum(b - zb) - zb * sum(a)

Where b is a weight the second term is a constant, and as a rule zb is 0.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from onnx2gpu.graph.codes import CodeProduct, coded
from onnx2gpu.graph.contraction import Packed, linear
from onnx2gpu.graph.convolution import Window, convolve, pool
from onnx2gpu.graph.dtypes import INT8, INT32, UINT8
from onnx2gpu.graph.movement import Pad, move_axis, reindex, replaced, reshape
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.rewrites.rewriter import rewrite
from onnx2gpu.graph.sizes import product
from onnx2gpu.graph.tensor import (
    Constant,
    Tensor,
    ancestry,
    cast,
    constant,
    fold,
)

SIGN = 128
"""Flipping this bit of an unsigned code gives the signed one that is so much less."""


def compute_on_codes(
    outputs: Sequence[Tensor], has_kernel: Callable[[CodeProduct], bool]
) -> list[Tensor]:
    if not any(isinstance(x, CodeProduct) for x in ancestry(outputs)):
        return list(outputs)

    def on_codes(node: Tensor) -> Tensor:
        if isinstance(node, CodeProduct):
            return _product(node) if has_kernel(node) else node.inputs[0]
        return _maximum(node) if isinstance(node, Window) and node.combiner == "max" else node

    return rewrite(outputs, on_codes)


def _product(node: CodeProduct) -> Tensor:
    (a, a_zero, _), (b, b_zero, _) = node.a, node.b
    b = _signed(b)
    if a.is_fixed:  # Any other stays as it is stored, and the kernel's loader flips the bit.
        a, a_zero = _signed(a), _signed(a_zero)
    if geometry := node.geometry:
        multiply = partial(convolve, a, geometry=geometry, groups=node.groups, zero_point=a_zero)
        sums, depth = multiply(b), product(b.shape[1:])
        totals_of_b = partial(_totals_of_filters, b)
        totals_of_a = partial(_totals_of_windows, multiply, b, node.groups)
    else:
        sums, depth = linear(a, move_axis(b, -1, -2), on_codes=True), a.shape[-1]
        totals_of_b = partial(_totals, b, [b.rank - 2])
        totals_of_a = partial(_totals, _signed(a), [a.rank - 1])
    za, zb = _offset(a_zero), _offset(b_zero)
    if za is not None:
        sums = sums - za * (totals_of_b() if zb is None else totals_of_b() - zb * depth)
    if zb is not None:
        sums = sums - zb * totals_of_a()
    return node.scaled(sums)


def _signed(codes: Tensor) -> Tensor:
    return cast(codes ^ SIGN, INT8) if codes.dtype == UINT8 else codes


def _offset(zero_point: Tensor) -> Tensor | None:
    """That of the signed codes, in int32, unless it is known to be 0."""
    signed = _signed(zero_point)
    return None if isinstance(signed, Constant) and not signed.load().any() else cast(signed, INT32)


def _totals(codes: Tensor, axes: Sequence[int]) -> Tensor:
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(codes.shape))
    folded = fold("reduce", ("add", INT32, tuple(axes)), [codes], shape, INT32, INT32.itemsize)
    if folded is not None:
        return folded
    # Through a view, or the reduction would take the product's epilogue for its own.
    return reindex(reduce("add", cast(codes, INT32), axes), shape, lambda position: position)


def _totals_of_filters(filters: Tensor) -> Tensor:
    totals = _totals(filters, range(1, filters.rank))
    return reshape(totals, totals.shape[:-1])


def _totals_of_windows(
    multiply: Callable[[Tensor], Tensor], filters: Tensor, groups: int
) -> Tensor:
    """For each output, from one more filter in each group, of ones."""
    outputs, *rest = map(int, filters.shape)
    totals = multiply(constant(np.ones([groups, *rest], INT8)))
    shape, width = replaced(totals.shape, 1, outputs), outputs // groups
    return (
        totals if groups == 1 else reindex(totals, shape, lambda p: replaced(p, 1, p[1] // width))
    )


def _maximum(window: Window) -> Tensor:
    """The greatest code has the greatest value, so only that one need be decoded."""
    (x,), geometry = window.inputs, window.geometry
    x = x.inputs[0] if isinstance(x, Pad) else x
    found = coded(x.inputs[0]) if isinstance(x, Packed) else None
    if not (found and found.is_uniform_along(*range(2 - x.rank, 0))):
        return window
    codes, zero, scale = found
    # A window that lay wholly in the padding would give the lowest code, and not -inf.
    sides = zip(geometry.before, geometry.after, geometry.kernel, geometry.dilations, strict=True)
    sees_input = all(d == 1 and a < taps and b < taps for a, b, taps, d in sides)
    if not (sees_input and isinstance(scale, Constant) and (scale.load() > 0).all()):
        return window
    steps = cast(pool("max", codes, geometry), scale.dtype) - cast(zero, scale.dtype)
    return cast(steps * scale, window.dtype)
