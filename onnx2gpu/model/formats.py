"""Telling from a file's first bytes what kind of file it is."""

import re

from onnx2gpu_runtime.errors import ModelError

HEAD_LENGTH = 256

_CHECKPOINT_ADVICE = "not an ONNX model: export it with torch.onnx.export"
_LOOKALIKES = {
    rb"\Z": "the file is empty",
    rb"version https://git-lfs": "this is a Git LFS pointer, not the model: run `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": (
        "this is an HTML or XML page, not a model: download the raw file"
    ),
    rb"PK\x03\x04": f"this is a zip archive such as a PyTorch checkpoint, {_CHECKPOINT_ADVICE}",
    rb"\x80[\x02-\x05]": f"this is a pickle such as a PyTorch checkpoint, {_CHECKPOINT_ADVICE}",
    rb"\x93NUMPY": "this is a NumPy array, not a model",
    rb"\x1f\x8b\x08": "this is a gzip archive, not a model: unpack it first",
    rb"GGUF": "this is a GGUF file, not an ONNX model",
    rb"(?s)....TFL3": "this is a TensorFlow Lite model, not an ONNX model",
    rb"(?s)....ORTM": "this is in ONNX Runtime's own format: use the .onnx file it was made from",
}


def is_safetensors(head: bytes) -> bool:
    """Tell whether a file starts as model.bin does: with a 64-bit length and a JSON object."""
    return head[4:10] == b'\0\0\0\0{"'


def refuse_lookalike(head: bytes) -> None:
    """Raise for the kinds of file that people mistake for a model."""
    for pattern, cause in _LOOKALIKES.items():
        if re.match(pattern, head):
            raise ModelError(cause)
