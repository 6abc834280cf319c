"""The zoo's exported graphs without their weights, for use where PyTorch is not installed.

    python -m models.zoo ONNX_DIR && python -m models.zoo_graphs ONNX_DIR

That refreshes them. Each large weight is replaced by its mean and spread, from which `load`
draws new values.
"""

import json
import lzma
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

FOLDER = Path(__file__).with_name("weightless")
NAMES = sorted(path.name.removesuffix(".onnx.xz") for path in FOLDER.glob("*.onnx.xz"))
BATCHED = ["mobilenet_v2:32", "resnet50:32", "decoder:8"]
_LARGEST_KEPT = 8


def load(spec: str, seed: int | None = 0) -> onnx.ModelProto:
    """Load NAME or NAME:BATCH. Without a seed the weights are zeros, which is enough to plan."""
    name, _, batch = spec.partition(":")
    model = onnx.load_from_string(lzma.decompress((FOLDER / f"{name}.onnx.xz").read_bytes()))
    random = np.random.default_rng(seed)
    for weight in model.graph.initializer:
        if weight.doc_string:
            mean, spread = json.loads(weight.doc_string)
            values = np.zeros(weight.dims, np.float32)
            if seed is not None:
                values = (random.random(weight.dims, np.float32) - 0.5) * (12**0.5 * spread) + mean
            weight.raw_data = values.tobytes()
    if batch:
        for port in (*model.graph.input, *model.graph.output):
            port.type.tensor_type.shape.dim[0].dim_value = int(batch)
    return model


def strip(path: Path) -> None:
    model = onnx.load(path)
    for weight in model.graph.initializer:
        values = numpy_helper.to_array(weight)
        if values.dtype == np.float32 and values.size > _LARGEST_KEPT:
            weight.doc_string = json.dumps([float(values.mean()), float(values.std())])
            weight.ClearField("raw_data")
    (FOLDER / f"{path.name}.xz").write_bytes(lzma.compress(model.SerializeToString()))


if __name__ == "__main__":
    for exported in Path(sys.argv[1]).glob("*.onnx"):
        strip(exported)
