"""Shortcuts that hold for nearly all data.

The device checks each as it goes. A call that breaks one is done again, with a plan that was traced
without it.
"""

from contextvars import ContextVar

from onnx2gpu_runtime.plan import Status

FINITE = Status.NOT_FINITE
"""No NaN or infinity arises. Weights filled up with zeros, for one, would spread it."""
UNPADDED = Status.PADDED
"""Every sequence of a batch fills its cache, so new entries go at the end."""

broken: ContextVar[frozenset[Status]] = ContextVar("broken", default=frozenset())
"""The assumptions that the present trace must do without."""


def may_assume(assumption: Status) -> bool:
    return assumption not in broken.get()
