"""`tune=True`, with made-up times in place of the device's."""

import numpy as np
import pytest

import onnx2gpu
from onnx2gpu.execution.tuning import Tuner
from onnx2gpu.planner.costs.window import Blocking
from onnx2gpu.planner.kernels import window
from onnx2gpu.planner.rules import partial_sums
from tests.oracle import Example, assert_close, node, normal, onnx_runtime
from tests.planning import model_of
from tests.test_joint_kernels import conv, depthwise
from tests.text_models import floats, kernels_for, parse

WEIGHTS, X = floats(48, 64), floats(40, 48)
MODEL = parse("main (float[40, 48] x) => (float[40, 64] y) { y = MatMul (x, w) }", w=WEIGHTS)


@pytest.fixture
def timed(monkeypatch, tmp_path):
    """The candidates that were timed, each of which seems faster than those before it."""
    monkeypatch.setenv("ONNX2GPU_CACHE", str(tmp_path))
    monkeypatch.setattr("onnx2gpu.execution.tuning.ROUNDS", 2)
    candidates, measure = [], Tuner.measure

    def ever_faster(*arguments):
        for choice, _ in measure(*arguments):
            candidates.append(choice.taken)
            yield choice, 1 / len(candidates)

    monkeypatch.setattr(Tuner, "measure", ever_faster)
    return candidates


def taken(tune):
    session = onnx2gpu.Session(MODEL, tune=tune)
    assert_close(session.run(None, {"x": X})[0], X @ WEIGHTS)
    (kernel,) = kernels_for(session, {"x": X})
    return kernel.tile


def test_the_winner_is_stored_for_tuned_sessions_alone(timed):
    by_rule = taken(tune=False)
    assert not timed

    winner = taken(tune=True)
    assert winner == timed[-1] != by_rule

    timed.clear()
    assert (taken(tune=True), taken(tune=False)) == (winner, by_rule)
    assert not timed


@pytest.mark.slow
def test_another_models_winner_may_change_the_next_kernel(timed, monkeypatch):
    """The tile of a window says how many shares of its mean there are to add."""
    monkeypatch.setattr(partial_sums, "WORTHWHILE", np.inf)
    blockings = [Blocking(side, side, lanes=4, workers=1) for side in (1, 2)]
    monkeypatch.setattr(window, "candidates", lambda *_: blockings)
    x = node("Transpose", normal(1, 40, 40, 20), perm=[0, 3, 1, 2])
    mean = node("GlobalAveragePool", depthwise(x, 20))
    for result in mean, conv(mean, 20, 5):
        model, feeds = model_of(result), Example(result).feeds()
        session = onnx2gpu.Session(model, tune=True)
        assert_close(session.run(None, feeds)[0], onnx_runtime(model, feeds)[0])
        assert timed
        timed.clear()
        summing, _ = kernels_for(session, feeds)
        assert summing.sums and summing.tile == blockings[1] and not timed
