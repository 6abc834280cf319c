import numpy as np
import pytest

import onnx2gpu
from onnx2gpu.execution.values import SharedList
from tests.text_models import assert_same, compare, floats, integer, parse, segments

APPENDING = """
main (int64 count, float[2, width] x) => (float[?, ?] joined, float[?, ?, ?] stacked, int64 n) {
    none = SequenceEmpty ()
    last, all = Loop (count, "", x, none) <body = step (int64 i, bool go, float[2, ?] old,
            seq(float[2, ?]) before) => (bool again, float[2, ?] new, seq(float[2, ?]) after) {
        again = Identity (go)
        new = Sin (old)
        longer = SequenceInsert (before, new)
        after = Identity (longer)
    }>
    joined = ConcatFromSequence <axis = -1> (all)
    stacked = ConcatFromSequence <axis = 1, new_axis = 1> (all)
    n = SequenceLength (all)
}"""
EDITING = """
main (seq(float[?]) items, float[n] x, int64 at) => (seq(float[?]) more, seq(float[?]) fewer,
        float[?] item) {
    more = SequenceInsert (items, x, at)
    fewer = SequenceErase (items, at)
    item = SequenceAt (items, at)
}"""


@pytest.mark.parametrize("width", [3, 50])
def test_appending_in_a_loop_plans_once(width):
    session = compare(parse(APPENDING), {"count": integer(120), "x": floats(2, width)})
    assert segments(session).planned <= 10


def test_appending_leaves_earlier_sequences_as_they_were():
    short = SharedList(["a"])
    first, second = short.appended("b"), short.appended("c")
    assert [list(short), list(first), list(second)] == [["a"], ["a", "b"], ["a", "c"]]
    assert short[-1] == "a"


def test_inserting_erasing_and_reading():
    items = [floats(n) for n in (2, 100, 0)]
    feeds = [{"items": items, "x": floats(70), "at": integer(at)} for at in (0, 2, -1, -2)]
    session = compare(parse(EDITING), *feeds)
    more, fewer, item = session.run(None, feeds[0])
    assert not any(np.shares_memory(x, y) for x in [*more, *fewer, item] for y in items)


@pytest.mark.parametrize("position", [2, -3])
def test_a_position_out_of_range_is_named(position):
    feed = {"items": [floats(2)] * 2, "x": floats(2), "at": integer(position)}
    with pytest.raises(onnx2gpu.InputError, match=f"position {position} .* sequence of 2"):
        onnx2gpu.Session(parse(EDITING)).run(None, feed)


def test_splitting_and_joining_again():
    model = parse("""
        main (float[3, n, 20] x, int64 each, int64[k] lengths) => (seq(float[?, ?, ?]) even,
                seq(float[?, ?]) planes, float[?, ?, ?] again) {
            even = SplitToSequence <axis = 1> (x, each)
            planes = SplitToSequence <axis = -2, keepdims = 0> (x)
            uneven = SplitToSequence <axis = 1> (x, lengths)
            again = ConcatFromSequence <axis = 1> (uneven)
        }""")
    feed = {"x": floats(3, 7, 20), "each": integer(3), "lengths": integer([1, 0, 4, 2])}
    session = compare(model, feed)
    with pytest.raises(onnx2gpu.Error, match=r"cannot split an axis of length 7 by \[1, 2\]"):
        session.run(None, feed | {"lengths": integer([1, 2])})


def test_mapping_over_tensors_of_different_shapes():
    model = parse("""
        main (seq(float[?]) items, float[1] gain) => (seq(float[?]) scaled) {
            scaled = SequenceMap <body = scale (float[?] x, float[1] g) => (float[?] y) {
                y = Mul (x, g)
            }> (items, gain)
        }""")
    compare(model, {"items": [floats(n) for n in (1, 5, 200, 0, 9)], "gain": floats(1)})


def test_an_optional_input():
    session = onnx2gpu.Session(
        parse("""
        main (optional(float[2]) x) => (float[2] y) {
            given = OptionalHasElement (x)
            y = If (given) <
                then_branch = some () => (float[2] a) { a = OptionalGetElement (x) },
                else_branch = none () => (float[2] b) { b = Constant <value = float[2] {1, 2}> () }>
        }""")
    )
    for feed in ({}, {"x": None}):
        assert_same(session.run(None, feed), [np.float32([1, 2])])
    assert_same(session.run(None, {"x": floats(2)}), [floats(2)])
