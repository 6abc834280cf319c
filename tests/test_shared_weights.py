"""A decoder stores each weight once: for prompts and for steps, and for a tied embedding."""

from dataclasses import replace

import numpy as np
import pytest

import onnx2gpu
from onnx2gpu_runtime.devices.device import open_device
from tests.oracle import check, const, node, normal, relative_error, uniform
from tests.planning import DEVICES, compiled, model_of
from tests.text_models import floats, parse, segments

TIED = """
    main (int64[1, new] ids, float[1, past, 64] cache)
            => (float[1, new, 1024] logits, float[1, all, 64] longer) {
        x = Gather (table, ids)
        longer = Concat <axis = 1> (cache, x)
        head = Transpose (table)
        logits = MatMul (x, head)
    }"""


@pytest.mark.parametrize(("precision", "itemsize", "error"), [("fp16", 2, 1e-3), ("fp32", 4, 1e-5)])
def test_a_step_reads_one_table_in_the_layout_of_a_prompt(monkeypatch, precision, itemsize, error):
    device, table = open_device(), floats(1024, 64)
    if (matrix := device.capabilities.matrix) and matrix.layouts:  # A step needs only those.
        with_limbs = replace(device.capabilities, matrix=replace(matrix, bfloat16=True))
        monkeypatch.setattr(device, "capabilities", with_limbs)
    session = onnx2gpu.Session(parse(TIED, table=table), precision=precision)
    logits, longer = session.run(None, {"ids": [[700]], "cache": floats(1, 3, 64)})
    assert relative_error(logits[0, 0], table @ table[700]) < error
    assert relative_error(longer[0, -1], table[700]) < error
    assert segments(session).compiler.weights.nbytes == table.size * itemsize


@pytest.mark.parametrize("device", DEVICES)
def test_any_number_of_rows_reads_the_same_weights(device):
    options, weights = replace(DEVICES[device], is_decoder=True), const(normal(256, 256))
    models = (model_of(node("MatMul", normal(rows, 256), weights)) for rows in (1, 4, 512))
    plans = (compiled(model, options)[0].executable.plan for model in models)
    assert len({x.weight.key for plan in plans for x in plan.buffers if x.weight}) == 1


def test_quantised_codes_serve_the_embedding_and_the_head():
    codes, scales = const(uniform(0, 256, 64, 2, 16, dtype=np.uint8)), const(normal(64, 2))
    rows = node("Reshape", codes, const(np.array([64, 32])))
    ids = np.array([[3, -1, 64]])
    x = node("com.microsoft.GatherBlockQuantized", rows, ids, scales, block_size=32)
    logits = node("com.microsoft.MatMulNBits", x, codes, scales, K=64, N=64, block_size=32)
    session = check(logits, tolerance=(1e-4, 1e-3))
    assert segments(session).compiler.weights.nbytes == 64 * (32 + 2 * 4)


def test_a_lookup_finds_its_rows_where_they_are_interleaved_for_a_product():
    table = const(normal(1030, 64, dtype=np.float16))
    x = node("Gather", table, np.arange(1029, 0, -21))
    session = check(x, node("MatMul", x, node("Transpose", table)), tolerance=(4e-3, 2e-2))
    assert segments(session).compiler.weights.nbytes <= 1040 * 64 * 2
