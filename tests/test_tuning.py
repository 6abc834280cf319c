"""`tune=True`, with made-up times in place of the device's."""

import pytest

import onnx2gpu
from onnx2gpu.execution.tuning import Tuner
from tests.oracle import assert_close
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
