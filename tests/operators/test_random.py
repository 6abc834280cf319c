import math

import numpy as np
import pytest

import onnx2gpu
from tests.oracle import Example, node, normal
from tests.text_models import integer, parse

COUNT = 100_000
NOISE = 5 / math.sqrt(COUNT)
"""Five standard errors of a mean of numbers whose deviation is 1."""


def sampler(*results, dtype=np.float32):
    example = Example(*results)
    example.declare_outputs([dtype(0)] * len(results))
    session, feeds = onnx2gpu.Session(example.model), example.feeds()
    return lambda: session.run(None, feeds)


def test_uniform():
    (x,) = sampler(node("RandomUniform", shape=[4, COUNT // 4], low=-1.0, high=3.0, seed=1.0))()
    assert x.min() >= -1 and x.max() <= 3
    np.testing.assert_allclose(np.histogram(x, 8, (-1, 3))[0] / COUNT, 1 / 8, atol=NOISE / 3)


def test_normal():
    (x,) = sampler(node("RandomNormalLike", normal(COUNT), mean=2.0, scale=3.0, seed=2.0))()
    unit = (np.float64(x) - 2) / 3
    edges = np.arange(-3, 4)
    expected = [(1 + math.erf(edge / math.sqrt(2))) / 2 for edge in edges]
    np.testing.assert_allclose((unit[:, None] < edges).mean(0), expected, atol=NOISE / 2)
    assert abs(np.mean(unit[1:] * unit[:-1])) < NOISE


def test_bernoulli():
    chances = np.float32([0, 0.1, 0.5, 1])
    (x,) = sampler(node("Bernoulli", np.tile(chances, (COUNT, 1)), seed=3.0))()
    np.testing.assert_allclose(x.mean(0), chances, atol=NOISE / 2)
    assert not x[:, 0].any() and x[:, 3].all()


def test_multinomial():
    logits = np.float32([[0, -np.inf, math.log(3)], [50, 50, 50]])
    (x,) = sampler(node("Multinomial", logits, sample_size=COUNT, seed=4.0), dtype=np.int32)()
    shares = [np.bincount(row, minlength=3) / COUNT for row in x]
    np.testing.assert_allclose(shares, [[0.25, 0, 0.75], [1 / 3] * 3], atol=NOISE / 2)


@pytest.mark.parametrize("operator", ["RandomUniform", "RandomNormal"])
def test_a_seed_repeats_a_sequence_and_no_seed_does_not(operator):
    def two_calls():
        nodes = [node(operator, shape=[COUNT], seed=seed) for seed in (5.0, None, None)]
        draw = sampler(*nodes)
        return np.array([draw(), draw()])

    first, second = two_calls(), two_calls()
    np.testing.assert_array_equal(first[:, 0], second[:, 0])
    others = np.concatenate([first.reshape(-1, COUNT), second[:, 1:].reshape(-1, COUNT)])
    np.testing.assert_allclose(np.corrcoef(others), np.eye(len(others)), atol=2 * NOISE)


@pytest.mark.parametrize(
    "use",
    [
        "start = Cast <to = 7> (r) end = Add (start, one) y = Slice (x, start, end)",
        "n = Cast <to = 7> (r) wide = Expand (one, n) count = Size (wide) y = Gather (x, count)",
        """low = Less (r, middle)
        y = If (low) <then_branch = a () => (float[?] u) { u = Neg (x) },
                      else_branch = b () => (float[?] v) { v = Identity (x) }>""",
    ],
    ids=["slice", "shape", "branch"],
)
def test_a_seeded_number_that_the_host_needs_changes_with_each_call(use):
    text = f"""main (float[8] x) => (float[?] y, float[1] r, float[8] noise) {{
        r = RandomUniform <shape = [1], high = 8.0, seed = 1.0> ()
        {use}
        noise = RandomNormalLike (x)
    }}"""
    session = onnx2gpu.Session(parse(text, one=integer([1]), middle=np.float32(4)))
    x = np.arange(1, 9, dtype=np.float32)
    ys, draws, noises = zip(*(session.run(None, {"x": x}) for _ in range(20)), strict=True)
    assert len({r.item() for r in draws}) == len({noise[0] for noise in noises}) == 20
    for y, (r,) in zip(ys, draws, strict=True):
        assert y.flat[0] == ((-1 if r < 4 else 1) if "If" in use else x[int(r)])
