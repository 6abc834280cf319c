"""Strings from a model, which may hold anything."""

NATIVE_ERRORS = Exception
"""What to catch around onnx's C++ code, whose exceptions have no narrower base."""


def text(value: str | bytes) -> str:
    """Return a string field as text. Protobuf gives bytes for one that is not UTF-8."""
    return value if isinstance(value, str) else value.decode(errors="backslashreplace")


def one_line(value: object) -> str:
    """Return one line with no control characters."""
    return repr(" ".join(str(value).split()))[1:-1]
