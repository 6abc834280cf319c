"""What a model may ask for. Each limit is far above what real models need."""

from onnx2gpu_runtime.errors import UnsupportedError

MAX_RANK = 16
"""Axes of one tensor."""

MAX_ELEMENTS = 2**31 - 1
"""Elements of one tensor: shaders count in 32 bits."""

MAX_NESTING = 24
"""Branches, loop bodies and function calls inside one another."""

MAX_NODES = 500_000
"""Nodes in all bodies, once functions are inlined."""

MAX_INLINED_BYTES = 1 << 29
"""Function bodies with their constants, counted once for each call."""

MAX_SPARSE_BYTES = 1 << 30
"""All of a model's sparse constants together, once they are made dense."""

MAX_FOLDED_BYTES = 1 << 28
"""A constant that the host makes out of smaller ones. The device computes what is larger."""

MAX_FOLDED_STEPS = 128
"""Operations that the host applies to get one large constant. The device does the rest."""


def check_limit(amount: int, limit: int, what: str) -> None:
    if amount > limit:
        raise UnsupportedError(f"{what} is past the limit of {limit:,}")
