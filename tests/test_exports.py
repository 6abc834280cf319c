"""What PyTorch's two exporters write, against ONNX Runtime. exports/export.py makes the models."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import onnx2gpu
from tests.oracle import assert_close, onnx_runtime
from tests.text_models import floats, segments

TOLERANCE = 1e-3, 1e-4
VOCABULARY = 48

both_exporters = pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])


class Export:
    def __init__(self, name, exporter):
        self.model = onnx.load(Path(__file__).parent / "exports" / f"{name}.{exporter}.onnx")
        self.session = onnx2gpu.Session(self.model)

    def check(self, **feed):
        outputs = self.session.run(None, feed)
        for got, want in zip(outputs, onnx_runtime(self.model, feed), strict=True):
            assert_close(got, want, tolerance=TOLERANCE)
        return outputs


def tokens(batch, length):
    return np.random.default_rng(length).integers(VOCABULARY, size=(batch, length))


@both_exporters
def test_vision(exporter):
    export = Export("vision", exporter)
    for batch, height, width in (1, 12, 14), (2, 9, 21), (3, 8, 8):
        export.check(image=floats(batch, 3, height, width))


@both_exporters
def test_encoder(exporter):
    export = Export("encoder", exporter)
    for batch, length in (1, 1), (2, 9), (3, 12), (1, 40):
        mask = np.ones((batch, length), np.int64)
        mask[-1, length // 2 + 1 :] = 0
        export.check(tokens=tokens(batch, length), mask=mask)


@pytest.mark.slow
@both_exporters
def test_decoder_with_a_cache_that_starts_empty(exporter):
    export, batch = Export("decoder", exporter), 2
    names = [port.name for port in export.session.get_inputs()[1:]]
    cache, new = [floats(batch, 2, 0, 4)] * len(names), tokens(batch, 8)
    for _ in range(20):
        logits, *cache = export.check(tokens=new, **dict(zip(names, cache, strict=True)))
        new = logits[:, -1:].argmax(-1)
    assert cache[0].shape[2] == 27
    assert segments(export.session).planned <= 3


@both_exporters
def test_lstm(exporter):
    export = Export("lstm", exporter)
    for batch, length in (2, 5), (1, 1), (3, 17):
        export.check(x=floats(batch, length, 6))


@pytest.mark.parametrize(("name", "exporter"), [("loop", "torchscript"), ("branch", "dynamo")])
def test_control_flow(name, exporter):
    export = Export(name, exporter)
    for batch, length in (2, 5), (1, 1), (12, 30):
        for sign in 1, -1:
            export.check(x=sign * floats(batch, length, 6))
