"""Models in ONNX's text syntax, for what takes a graph as an attribute or several segments."""

import numpy as np
from onnx import numpy_helper, parser

import onnx2gpu
from tests.oracle import assert_close, onnx_runtime


def parse(text, opset=21, **initializers):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]> {text}')
    arrays = initializers.items()
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in arrays)
    return model


def floats(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def integer(value):
    return np.array(value, np.int64)


def assert_same(got, want, precision=None):
    """Also for sequences and optionals."""
    if isinstance(want, list):
        assert isinstance(got, list)
        for got_item, want_item in zip(got, want, strict=True):
            assert_same(got_item, want_item, precision)
    elif want is None:
        assert got is None
    else:
        assert_close(got, want, precision)


def compare(model, *feeds, precision=None):
    """Compare one Session with ONNX Runtime on each feed, and return the Session."""
    session = onnx2gpu.Session(model, precision=precision)
    for feed in feeds:
        assert_same(session.run(None, feed), onnx_runtime(model, feed), precision)
    return session


def segments(session):
    """The session's cache of plans and weights."""
    return session._executor.segments


def kernels_for(session, feed):
    """The kernel specifications of a call, from a new session with the same settings."""
    fresh, compilations = session.with_device(None), []
    segments(fresh).compiler.observer = compilations.append
    fresh.run(None, feed)
    return [kernel for compilation in compilations for kernel in compilation.kernels]
