"""From the attributes that describe a sliding window to its `Geometry`."""

from collections.abc import Sequence
from dataclasses import replace

from onnx2gpu.graph.convolution import Geometry
from onnx2gpu.graph.sizes import Shape, Size, larger
from onnx2gpu.importer.operators.arguments import check_choice
from onnx2gpu_runtime.errors import ModelError

SAME = ("SAME_UPPER", "SAME_LOWER")


def entries(name: str, values: Sequence[int], count: int, least: int) -> list[int]:
    """Check an attribute that lists `count` numbers, which are all `least` if it is left out."""
    if len(values) not in (0, count) or any(value < least for value in values):
        raise ModelError(f"{name} must be {count} numbers from {least} up, not {list(values)}")
    return list(values) or [least] * count


def leading_half(total: Size, auto_pad: str) -> Size:
    """The part of an axis's padding that goes before it."""
    return total // 2 if auto_pad == "SAME_UPPER" else (total + 1) // 2


def check_window(
    kernel_shape: Sequence[int],
    auto_pad: str,
    dilations: Sequence[int],
    pads: Sequence[int],
    strides: Sequence[int],
) -> None:
    """Refuse attributes that fit no input."""
    rank = len(kernel_shape or strides or dilations) or (len(pads) + 1) // 2 or 1
    window_geometry(
        (1,) * (rank + 2), kernel_shape or [1] * rank, auto_pad, dilations, pads, strides
    )


def window_geometry(
    shape: Shape,
    kernel: Sequence[Size],
    auto_pad: str = "NOTSET",
    dilations: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Geometry:
    """How a window slides over an input of `shape`, which is [batch, channels, ...]."""
    check_choice("auto_pad", auto_pad, ("NOTSET", "", "VALID", *SAME))
    rank = len(kernel)
    if not rank or len(shape) != rank + 2:
        raise ModelError(f"a kernel of {list(kernel)} does not fit an input of {list(shape)}")
    amounts = entries("pads", () if auto_pad == "VALID" else pads, 2 * rank, 0)
    geometry = Geometry(
        entries("the kernel's shape", [int(length) for length in kernel], rank, 1),
        entries("strides", strides, rank, 1),
        entries("dilations", dilations, rank, 1),
        amounts[:rank],
        amounts[rank:],
    )
    if auto_pad not in SAME:
        return geometry
    before, after = [], []
    for length, span, stride in zip(shape[2:], geometry.spans, geometry.strides, strict=True):
        total = larger(span - 1 - (length - 1) % stride, 0)
        before.append(leading_half(total, auto_pad))
        # Padding that no window reaches keeps the formula of an open length simple.
        after.append((total if isinstance(total, int) else span - 1) - before[-1])
    return replace(geometry, before=before, after=after)
