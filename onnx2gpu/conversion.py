"""Opening a model in either format, and converting one to model.bin."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from onnx2gpu.files import StrPath, read_file, refuse_overwriting
from onnx2gpu.importer.halving import with_halved_weights
from onnx2gpu.limits import MAX_RANK, check_limit
from onnx2gpu.model import Model, Port, Precision
from onnx2gpu.model.binfile import read_model, write_model
from onnx2gpu.model.formats import HEAD_LENGTH, is_safetensors, refuse_lookalike
from onnx2gpu_runtime.errors import InputError

if TYPE_CHECKING:
    from onnx import ModelProto

ModelSource: TypeAlias = "StrPath | bytes | ModelProto"


def load_model(source: ModelSource) -> Model:
    """Open an ONNX model or a model.bin, whichever the content shows it to be.

    A model.bin is not checked for what it needs, so that any can be described.
    """
    return _read(source, read_model)[0]


def check_precision(precision: object) -> None:
    if precision not in (None, "fp32", "fp16"):
        raise InputError(f"precision must be 'fp32' or 'fp16', not {precision!r}")


def convert(
    model: ModelSource,
    output: StrPath | None = None,
    *,
    precision: Precision | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> Path:
    """Write a model as a model.bin and return its path. This needs no GPU or driver.

    Args:
        model: The path or the bytes of a model, or a `ModelProto`.
        output: By default the model's path, ending in `.bin`.
        precision: "fp16" stores in half the weights and embeddings that can bear it, and becomes
            the file's default precision.
        shapes: Shapes by input name, to pin dimensions that the model leaves open.
    """
    check_precision(precision)
    loaded, files = load_model_and_files(model)
    if output is None:
        if not isinstance(model, str | os.PathLike):
            raise InputError("a model that is not a file needs an output path")
        output = Path(model).with_suffix(".bin")
    refuse_overwriting(output, *files)
    if shapes:
        loaded = replace(loaded, inputs=_pinned_inputs(loaded.inputs, shapes))
    if precision == "fp16":
        loaded = with_halved_weights(loaded)
    write_model(replace(loaded, precision=precision or loaded.precision), output)
    return Path(output)


def load_model_and_files(source: ModelSource) -> tuple[Model, list[Path]]:
    """Return a model that is fit to run, and the files that it was read from."""
    return _read(source, _read_and_check)


def _read(
    source: ModelSource, read_bin: Callable[[StrPath | bytes], Model]
) -> tuple[Model, list[Path]]:
    if isinstance(source, bytearray | memoryview):
        source = bytes(source)
    files = [Path(source)] if isinstance(source, str | os.PathLike) else []
    if isinstance(source, str | os.PathLike | bytes):
        head = source[:HEAD_LENGTH] if isinstance(source, bytes) else read_file(source, HEAD_LENGTH)
        if is_safetensors(head):
            return read_bin(source), files
        refuse_lookalike(head)

    # Importing onnx is slow, and a model.bin has no need of it.
    from onnx2gpu.importer.reader import read_onnx_and_data_files

    model, data_files = read_onnx_and_data_files(source)
    return model, files + data_files


def _read_and_check(source: StrPath | bytes) -> Model:
    """Another release may have written a model.bin, with other operators and checks."""
    # Only now, so that a session's device opens while the operators are imported.
    from onnx2gpu.execution.control import check_signatures
    from onnx2gpu.importer.checks import check_model
    from onnx2gpu.importer.refusals import Refusals

    model, refusals = read_model(source), Refusals()
    check_model(model, refusals)
    refusals.raise_if_needed()
    check_signatures(model)
    return model


def _pinned_inputs(
    ports: tuple[Port, ...], shapes: Mapping[str, Sequence[int]]
) -> tuple[Port, ...]:
    names = [port.name for port in ports]
    for name in shapes:
        if name not in names:
            raise InputError(f"cannot pin the shape of {name!r}: the model's inputs are {names}")
    return tuple(
        _pinned(port, shapes[port.name]) if port.name in shapes else port for port in ports
    )


def _pinned(port: Port, wanted: Sequence[int]) -> Port:
    problem = f"cannot pin the shape of {port.name!r} to {wanted!r}"
    try:
        shape = tuple(operator.index(size) for size in wanted)
    except TypeError:
        raise InputError(f"{problem}: a shape is a sequence of integers") from None
    check_limit(len(shape), MAX_RANK, f"the rank of {port.name!r}")
    if min(shape, default=0) < 0:
        raise InputError(f"{problem}: a length cannot be negative")
    if not port.fits(shape):
        raise InputError(f"{problem}: the model takes {port.shape}")
    return replace(port, shape=shape)
