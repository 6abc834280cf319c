"""Operators that are sequential by nature, and so run on the host."""

import numpy as np

from onnx2gpu.graph.movement import normal_axis
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError
from onnx2gpu_runtime.plan import Array


@operator("Unique", place="host")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    if axis is None:
        x, axis = x.reshape(-1), 0
    axis = normal_axis(axis, x.ndim)
    keys = x.astype(np.float32) if x.dtype.name == "bfloat16" else x
    _, firsts, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    if not sorted:
        order = np.argsort(firsts)
        firsts, inverse, counts = firsts[order], np.argsort(order)[inverse], counts[order]
    indices = (values.reshape(-1).astype(np.int64) for values in (firsts, inverse, counts))
    return x.take(firsts, axis), *indices


@operator("NonMaxSuppression", place="host")
def non_max_suppression(
    boxes: Array,
    scores: Array,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Array | None = None,
    score_threshold: Array | None = None,
    *,
    center_point_box: int = 0,
) -> Array:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ModelError(f"boxes of {list(boxes.shape)} do not fit scores of {list(scores.shape)}")
    limit = _number(max_output_boxes_per_class, 0)
    overlap = _number(iou_threshold, 0)
    if not 0 <= overlap <= 1:
        raise ModelError(f"iou_threshold is {overlap}, but must be from 0 to 1")
    first, second = boxes[..., :2], boxes[..., 2:]
    if center_point_box:
        lows, highs = first - second / 2, first + second / 2
    else:
        lows, highs = np.minimum(first, second), np.maximum(first, second)

    eligible = scores > _number(score_threshold, -np.inf)
    if score_threshold is None:
        eligible[...] = True
    selected = []
    for image, label in np.argwhere(eligible.any(axis=2)):
        candidates = np.flatnonzero(eligible[image, label])
        ranked = candidates[np.argsort(-scores[image, label, candidates], kind="stable")]
        kept = _suppress(lows[image, ranked], highs[image, ranked], limit, overlap)
        selected += [(image, label, box) for box in ranked[kept]]
    return np.array(selected, np.int64).reshape(-1, 3)


def _number(x: Array | None, default: float) -> float:
    return default if x is None or not x.size else x.flat[0].item()


def _suppress(lows: Array, highs: Array, limit: float, overlap: float) -> list[int]:
    """Choose among boxes that are ranked from the best, given by two opposite corners."""
    areas = (highs - lows).prod(axis=1)
    kept: list[int] = []
    rest = np.arange(len(areas))
    while rest.size and len(kept) < limit:
        best, rest = rest[0], rest[1:]
        kept.append(int(best))
        sides = np.minimum(highs[best], highs[rest]) - np.maximum(lows[best], lows[rest])
        shared = np.maximum(sides, 0).prod(axis=1)
        with np.errstate(invalid="ignore", divide="ignore"):  # empty boxes overlap nothing
            rest = rest[~(shared / (areas[best] + areas[rest] - shared) > overlap)]
    return kept
