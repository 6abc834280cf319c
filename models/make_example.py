"""Write example.onnx, a small untrained image classifier, and example_input.npy beside it."""

from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from onnx import numpy_helper

_GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
example (float[batch, 3, height, width] x) => (float[batch, 10] y) {
    [stem] stem_sum = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(x, stem_weight, stem_bias)
    [stem_relu] stem = Relu(stem_sum)
    [depthwise] spread = Conv<pads = [1, 1, 1, 1], group = 16>(stem, depthwise_weight)
    [depthwise_swish] gated = HardSwish(spread)
    [pointwise] mixed = Conv(gated, pointwise_weight)
    [residual] features = Add(mixed, stem)
    [pool] pooled = GlobalAveragePool(features)
    [flatten] row = Flatten(pooled)
    [classifier] logits = Gemm(row, classifier_weight, classifier_bias)
    [softmax] y = Softmax(logits)
}
"""
_WEIGHTS = {
    "stem_weight": (16, 3, 3, 3),
    "stem_bias": (16,),
    "depthwise_weight": (16, 1, 3, 3),
    "pointwise_weight": (16, 16, 1, 1),
    "classifier_weight": (16, 10),
    "classifier_bias": (10,),
}


def main() -> None:
    random = np.random.RandomState(0)
    model = onnx.parser.parse_model(_GRAPH)
    for name, shape in _WEIGHTS.items():
        weight = random.normal(0, 0.25, shape).astype(np.float32)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    folder = Path(__file__).parent
    onnx.save(model, folder / "example.onnx")
    np.save(folder / "example_input.npy", random.rand(1, 3, 32, 32).astype(np.float32))


if __name__ == "__main__":
    main()
