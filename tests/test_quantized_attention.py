"""Attention in QDQ models, whose weights may be quantised too."""

import numpy as np
import pytest

from tests.operators.test_quantization import I8, U8, codes
from tests.oracle import check, configurations, const, node, normal, table
from tests.planning import kernels_of
from tests.test_integer_products import decoded, rounded, zero

SCALE = 1 / 64


def attention(weigh, queries=(2, 19, 24), keys=(2, 24, 150), values=(2, 150, 40), mask=None):
    q, k, v = (decoded(codes(*shape), zero(), SCALE) for shape in (queries, keys, values))
    logits = rounded(node("MatMul", q, k), 1 / 4, I8(3))
    weights = node("Softmax", logits if mask is None else node("Add", logits, mask))
    return node("MatMul", weigh(weights), v)


def in_steps(weights):
    return rounded(weights, 1 / 256, U8(0))


def without_nan(weights):
    return in_steps(node("Where", node("IsNaN", weights), np.float32(0), weights))


def by_row(weights):
    scales, zeros = const(np.full(19, 1 / 256, np.float32)), const(np.zeros(19, U8))
    return decoded(node("QuantizeLinear", weights, scales, zeros, axis=1), zeros, scales, axis=1)


def decoded_otherwise(weights):
    return decoded(node("QuantizeLinear", weights, 1 / 128, const(U8(9))), const(U8(2)), 1 / 128)


def equal_logits():
    """Each weight is half a step."""
    queries = decoded(np.arange(64, dtype=U8).repeat(2).reshape(1, 64, 2))
    keys, values = (decoded(np.full(shape, 100, U8)) for shape in ((1, 2, 128), (1, 128, 8)))
    weights = node("Softmax", node("MatMul", queries, keys))
    return node("MatMul", rounded(weights, 1 / 64, U8(0)), values)


def keys_transposed_after_decoding():
    q, k, v = (decoded(codes(2, n, 24), zero(), SCALE) for n in (19, 150, 150))
    scores = node("MatMul", q, node("Transpose", k, perm=[0, 2, 1]))
    return node("MatMul", in_steps(node("Softmax", scores)), v)


BLIND = np.where(np.arange(19)[:, None] * 9 > np.arange(150), 0, -np.inf).astype(np.float32)
FUSED = {
    "unsigned": attention(in_steps),
    "signed-and-saturated": attention(lambda x: rounded(x, 1 / 512, I8(-7))),
    "masked": attention(in_steps, mask=normal(2, 1, 150)),
    "a-query-sees-no-key": attention(without_nan, mask=BLIND),
    "ties": equal_logits(),
    "keys-transposed-after-decoding": keys_transposed_after_decoding(),
    "one-step": attention(in_steps, keys=(2, 24, 5), values=(2, 5, 8)),
    "shared-keys": attention(in_steps, keys=(1, 24, 150), values=(1, 150, 40)),
}
APART = {
    "a-scale-for-each-row": attention(by_row),
    "another-zero-point": attention(decoded_otherwise),
    "one-query": attention(in_steps, queries=(2, 1, 24)),
    "few-queries-and-many-keys": attention(in_steps, keys=(2, 24, 900), values=(2, 900, 8)),
    "values-are-weights": node(
        "MatMul", *[in_steps(node("Softmax", node("MatMul", *[decoded(codes(2, 9, 9))] * 2)))] * 2
    ),
}


def families(*results, **options):
    return [x.family for x in kernels_of(*results, **options)]


@pytest.mark.parametrize("device", ["large-fp16", "large-fp32"])
@table(FUSED)
def test_it_is_one_kernel_on_halves(row, device):
    (kernel,) = (x for x in kernels_of(*row.results, device=device) if x.engine)
    assert kernel.family == "attention" and kernel.engine.multiplies_halves


@table(APART)
def test_near_misses_stay_apart(row):
    assert not {"attention", "fma_attention", "decode"} & set(families(*row.results))


def test_weights_that_are_not_quantised_are_fused_as_floats():
    assert families(attention(lambda x: x))[-1] == "attention"


def test_heads_too_wide_to_fuse_stay_on_integer_matrices():
    kernels = kernels_of(attention(in_steps, queries=(2, 19, 512), keys=(2, 512, 150)))
    assert [x.engine.name for x in kernels if x.engine] == ["integers"] * 2
    assert kernels[-1].family == "matmul"


def test_values():
    check(FUSED["masked"])


@pytest.mark.slow
@configurations("fp32", "fp16", "no-layouts", "no-matrices", "small-limits")
@table(FUSED | APART)
def test_more_values(row, precision):
    row.check(precision=precision)


@pytest.mark.slow
def test_open_sizes():
    result = attention(in_steps, (2, "m", 24), (2, 24, "n"), (2, "n", 8))
    check(result, sizes=[{"m": 9, "n": 70}, {"m": 12, "n": 64}, {"m": 1, "n": 3}])
