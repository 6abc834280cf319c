"""Greedy decoding on onnx2gpu and on ONNX Runtime, through the same loop."""

import numpy as np
import onnx

from tests.oracle import onnxruntime


class Oracle(onnxruntime.InferenceSession):
    """It takes `on_device`, and never rounds activations to 8 bits."""

    def __init__(self, path):
        model, options = onnx.load(path), onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
            if attribute.name == "accuracy_level":
                attribute.i = 0
        super().__init__(model.SerializeToString(), options)

    def run(self, names, feed, on_device=False):
        return super().run(names, feed)


def decode(decoder, prompt, steps, forced=None):
    """Each step's logits, as [step, batch, vocabulary]. `forced` overrides the choice of tokens."""
    tokens, length, results = np.array(prompt), 0, []
    cache = decoder.empty_cache(len(tokens), capacity=tokens.shape[1] + steps)
    for step in range(steps):
        logits, cache = decoder.step(tokens, cache, length)
        results.append(logits[:, -1])
        length += tokens.shape[1]
        tokens = (results[-1].argmax(-1) if forced is None else forced[step])[:, None]
    return np.array(results)
