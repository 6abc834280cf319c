"""The optional features that a quirk, a failed check or `ONNX2GPU_DISABLE` can turn off."""

import os
from dataclasses import replace

from ..capabilities import Capabilities
from ..errors import InputError

NAMES = (
    "matrices",
    "bfloat16",
    "int8",
    "subgroups",
    "memory_model",
    "narrow_storage",
    "float16",
    "int64",
    "float64",
)


def without(capabilities: Capabilities, *names: str) -> Capabilities:
    """Turn off these features, and those that need them."""
    matrix = None if {"matrices", "subgroups", "float16"} & set(names) else capabilities.matrix
    if matrix and "int8" in names:
        matrix = replace(matrix, int8=None)
    return replace(
        capabilities,
        matrix=replace(matrix, bfloat16=False) if matrix and "bfloat16" in names else matrix,
        subgroup_size=None if "subgroups" in names else capabilities.subgroup_size,
        memory_model=capabilities.memory_model and "memory_model" not in names,
        narrow_storage=capabilities.narrow_storage and "narrow_storage" not in names,
        float16=capabilities.float16 and "float16" not in names,
        int64=capabilities.int64 and "int64" not in names,
        float64=capabilities.float64 and "float64" not in names,
    )


def disabled_by_user() -> list[str]:
    names = os.environ.get("ONNX2GPU_DISABLE", "").lower().replace(",", " ").split()
    if unknown := [name for name in names if name not in NAMES]:
        raise InputError(f"ONNX2GPU_DISABLE names {unknown[0]!r}: choose from {', '.join(NAMES)}")
    return names
