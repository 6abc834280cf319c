"""Finding external data, and keeping a model from reaching other files through it."""

import os
import re
from pathlib import Path, PureWindowsPath

from onnx import TensorProto

from onnx2gpu.importer.reader.wire import OWN_BYTES
from onnx2gpu.importer.text import text
from onnx2gpu.model.stored import Bytes, open_bytes
from onnx2gpu_runtime.errors import ModelError


class ExternalData:
    def __init__(self, model_path: Path | None, model_bytes: bytes) -> None:
        self._model_path = model_path
        self._own_bytes = memoryview(model_bytes)
        self.files: dict[Path, Bytes] = {}

    def read(self, tensor: TensorProto, what: str, needed: int) -> Bytes:
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        location = entries.get("location", "")
        problem = f"the external data {location!r} of {what}"
        numbers = entries.get("offset", "0"), entries.get("length", str(needed))
        if not all(re.fullmatch("[0-9]{1,20}", number) for number in numbers):
            raise ModelError(f"{problem} has a bad offset or length: {numbers}")
        offset, length = map(int, numbers)
        # Some exporters write a length of zero to mean that of the tensor.
        end = offset + (length or needed)
        data = self._own_bytes if location == OWN_BYTES else self._file(location, problem)
        if end > len(data):
            raise ModelError(f"{problem} is truncated: it has {len(data):,} of {end:,} bytes")
        return data[offset:end]

    def _file(self, location: str, problem: str) -> Bytes:
        path = self._find(location, problem)
        if path not in self.files:
            self.files[path] = open_bytes(path)
        return self.files[path]

    def _find(self, location: str, problem: str) -> Path:
        # Windows paths know both separators, so this is strict on every system.
        relative = PureWindowsPath(location)
        if not location or "\0" in location or relative.anchor or ".." in relative.parts:
            raise ModelError(f"{problem} must be a relative path with no '..'")
        if self._model_path is None:
            raise ModelError(f"{problem} cannot be found from bytes or a proto: give the path")
        # In the Hugging Face cache, the model and its data are both links into another folder.
        folders = self._model_path.parent.resolve(), self._model_path.resolve().parent
        for folder in folders:
            path = Path(os.path.realpath(folder.joinpath(*relative.parts)))
            if not any(path.is_relative_to(allowed) for allowed in folders):
                raise ModelError(f"{problem} links to a place outside the model's folder")
            if os.path.isfile(path):  # noqa: PTH113 - Path.is_file raises for an overlong name.
                return path
        raise ModelError(f"{problem} is missing: put it in {str(folders[0])!r}")
