from dataclasses import replace

import numpy as np
import pytest

from onnx2gpu.planner.costs.recurrent import Problem
from onnx2gpu_runtime.devices.device import open_device
from tests.oracle import (
    case,
    check,
    check_refused,
    configurations,
    const,
    node,
    normal,
    reference,
    table,
)
from tests.planning import pick_tiles
from tests.text_models import segments

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
CELLS = {
    "rnn": ("RNN", {}),
    "gru": ("GRU", {}),
    "gru-linear": ("GRU", {"linear_before_reset": 1}),
    "lstm": ("LSTM", {}),
}
OPEN = [{"t": 5, "n": 2}, {"t": 1, "n": 1}, {"t": 40, "n": 11}]


def layer(
    kind,
    units=6,
    steps=5,
    batch=3,
    *,
    bare=False,
    lengths=None,
    fed=False,
    dtype=np.float32,
    **attributes,
):
    """Unless `bare`, with a bias, an initial state and peepholes. `fed` weights are inputs."""
    directions = 2 if attributes.get("direction") == "bidirectional" else 1
    rows, order = GATES[kind] * units, -1 if attributes.get("layout") else 1

    def weights(*shape):
        values = normal(directions, *shape, scale=0.8 / shape[-1] ** 0.5, dtype=dtype)
        return values if fed else const(values)

    def state():
        return None if bare else normal(*(directions, batch)[::order], units, dtype=dtype)

    x = normal(*(steps, batch)[::order], 7, dtype=dtype)
    operands = [x, weights(rows, 7), weights(rows, units), None if bare else weights(2 * rows)]
    operands += [None if lengths is None else np.int32(lengths), state()]
    if kind == "LSTM":
        operands += [state(), None if bare else weights(3 * units)]
    return node(kind, *operands, outputs=2 + (kind == "LSTM"), hidden_size=units, **attributes)


def each_cell(name, options=None, **arguments):
    return {
        f"{cell}-{name}": case(layer(kind, **own, **arguments), **options or {})
        for cell, (kind, own) in CELLS.items()
    }


KERNELS = {
    "lstm": layer("LSTM", 20, direction="bidirectional"),
    "gru-in-slices": layer("GRU", 270, steps=3),
}

ROWS = {
    **each_cell("open", {"sizes": OPEN}, steps="t", batch="n", direction="bidirectional"),
    **each_cell("lengths", batch=4, lengths=[5, 2, 0, 1], direction="bidirectional", clip=0.7),
    **each_cell("batch-first", {"oracle": reference}, layout=1, bare=True),
    **each_cell("in-slices", units=333, steps=4, batch=9, direction="reverse"),
    "one-unit": layer("LSTM", 1, bare=True),
    "one-of-everything": layer("RNN", 1, 1, 1),
    "thousands-of-units": layer("RNN", 2050, steps=3, batch=2),
    "long": layer("LSTM", 33, steps=12_000, batch=1, direction="bidirectional", bare=True),
    "reverse-with-lengths": layer("GRU", lengths=[3, 5, 1], direction="reverse"),
    "weights-at-run-time": layer("LSTM", 9, fed=True, direction="bidirectional"),
    "coupled-gates": layer("LSTM", input_forget=1),
    "float16": layer("GRU", dtype=np.float16),
    "float64": case(layer("LSTM", dtype=np.float64), oracle=reference),
    "activations-by-direction": layer(
        "LSTM",
        direction="bidirectional",
        activations=["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "LeakyRelu"],
        activation_alpha=[0.3, 0.9, 1.5, 0.2],
        activation_beta=[0.4, 0.6],
    ),
    "other-activations": layer(
        "GRU",
        direction="bidirectional",
        activations=["Affine", "Softplus", "ThresholdedRelu", "Relu"],
        activation_alpha=[0.1, 0.2],
        activation_beta=[0.5],
    ),
}


@configurations()
@table(KERNELS)
def test_kernels(row, precision):
    row.check(precision=precision)


@table(ROWS)
def test_layers(row):
    row.check()


@pytest.mark.parametrize("rank", [0, 5, -1])
@pytest.mark.parametrize("kind", ["GRU", "LSTM"])
def test_the_sharings_of_a_gpu(monkeypatch, kind, rank):
    device = open_device()
    monkeypatch.setattr(device, "capabilities", replace(device.capabilities, software=False))
    pick_tiles(monkeypatch, lambda problem, all_: all_[rank if type(problem) is Problem else 0])
    check(layer(kind, 21, steps=4, batch=5))


@pytest.mark.parametrize("units", [8, 200])
def test_one_plan_serves_other_lengths(units):
    sizes = [{"t": steps} for steps in (17, 63, 30)]
    session = check(layer("LSTM", units, "t", direction="bidirectional"), sizes=sizes)
    assert segments(session).planned == 1


def test_no_steps():
    def nothing(model, feeds):
        return np.zeros((0, 1, 3, 6), np.float32), np.zeros((1, 3, 6), np.float32)

    check(layer("GRU", steps=0), oracle=nothing)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (layer("LSTM", lengths=[1, 6, 1]), "index 6 is out of range"),
        (layer("GRU", lengths=[1, -1, 1]), "out of range"),
        (layer("GRU", lengths=[1, 1]), "sequence_lens must have the shape"),
        (layer("RNN", direction="sideways"), "direction is 'sideways'"),
        (layer("RNN", activations=["Swish"]), "activation is 'swish'"),
        (layer("LSTM", activations=["Tanh"]), "expected 3 activations"),
        (node("RNN", normal(2, 1, 3), normal(1, 4, 2), normal(1, 4, 4)), "W must have the shape"),
    ],
)
def test_refusals(result, message):
    check_refused(result, message)
