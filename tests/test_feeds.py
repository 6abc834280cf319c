from unittest.mock import Mock

import ml_dtypes
import numpy as np
import pytest

from onnx2gpu.execution.feeds import check_names, checked
from onnx2gpu.model import Body, Model, Port
from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.memory.arrays import DeviceArray

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3)


def port(dtype="float32", shape=None, containers=(), name="x"):
    return Port(name, np.dtype(dtype), shape, containers)


def test_a_right_array_is_not_copied():
    for array in (VALUES, np.asfortranarray(VALUES), np.broadcast_to(VALUES[0], (4, 3))):
        assert checked(port(shape=("n", 3)), array) is array


@pytest.mark.parametrize(
    ("dtype", "given"),
    [
        ("float32", VALUES.astype(np.float64)),
        ("float32", VALUES.astype(">f4")),
        ("float32", VALUES.astype(ml_dtypes.bfloat16)),
        ("float32", VALUES.astype(np.uint8)),
        ("float32", [[1, 2.5]]),
        ("float32", [np.inf, np.nan]),
        ("float32", np.float32(2)),
        ("float16", VALUES.astype(ml_dtypes.bfloat16)),
        (ml_dtypes.bfloat16, VALUES),
        (ml_dtypes.bfloat16, [1, 256]),
        (ml_dtypes.int4, [-8, 7]),
        ("int64", VALUES.astype(">i4")),
        ("int64", 16000),
        ("int64", [True]),
        ("int64", []),
        ("uint8", [0, 255]),
        ("bool", [0, 1]),
    ],
)
def test_casts_that_keep_the_meaning(dtype, given):
    result = checked(port(dtype), given)
    assert type(result) is np.ndarray
    assert (result.dtype, result.shape) == (np.dtype(dtype), np.shape(given))
    np.testing.assert_array_equal(result.astype(float), np.asarray(given).astype(float))


@pytest.mark.parametrize(
    ("dtype", "given", "cause"),
    [
        ("int64", VALUES, "takes int64 .* got float32"),
        ("bool", VALUES, "got float32"),
        ("int32", [2**31], "2147483648, which is out of range"),
        ("int64", np.uint64([2**63]), "out of range"),
        ("uint8", [-1], "out of range"),
        ("bool", [2], "out of range"),
        ("float32", [1e300], "out of range"),
        ("float16", [70000], "cannot hold exactly"),
        ("float32", [2**24 + 1], "cannot hold exactly"),
        ("float32", [1j], "not real numbers"),
        ("float32", "text", "not real numbers"),
        ("float32", np.zeros(1, [("a", "f4")]), "not real numbers"),
        ("int64", [10**30], "not real numbers"),
        ("float32", [[1], [1, 2]], "no array"),
        ("float32", np.ma.masked_equal(VALUES, 1), "masked"),
        ("float32", None, "got None"),
    ],
)
def test_refused_values(dtype, given, cause):
    with pytest.raises(InputError, match=cause):
        checked(port(dtype), given)


@pytest.mark.parametrize(
    ("declared", "given", "cause"),
    [
        (("n", 3, None, None), (1, 8, 8, 3), r"channels-last.*x.transpose\(0, 3, 1, 2\)"),
        (("n", 3, None, None), (8, 8, 3), r"channels-last image without a batch axis"),
        (("n", 3, None, None), (3, 8, 8), "batch axis is missing"),
        ((1, 8, 8, 3), (1, 3, 8, 8), "channels-first"),
        (("n", 3, None), (2, 4, 5), r"\('n', 3, '\?'\), but got shape \(2, 4, 5\)$"),
        ((), (1,), r"got shape \(1,\)$"),
    ],
)
def test_wrong_shapes(declared, given, cause):
    with pytest.raises(InputError, match=cause):
        checked(port(shape=declared), np.zeros(given, np.float32))


def test_a_device_array_passes_only_as_it_is():
    array = DeviceArray(Mock(), Mock(), (2, 3), VALUES.dtype)
    assert checked(port(shape=("n", 3)), array) is array
    with pytest.raises(InputError, match="device array of float32"):
        checked(port("float16"), array)
    with pytest.raises(InputError, match="got shape"):
        checked(port(shape=(3, 3)), array)


def test_containers():
    wrapped = port(containers=("optional", "seq"))
    assert checked(wrapped, None) is None
    assert [item.dtype for item in checked(wrapped, (VALUES, [1.0]))] == [np.float32] * 2
    with pytest.raises(InputError, match="list of arrays"):
        checked(wrapped, VALUES)


def test_names():
    inputs = (port(), port(name="maybe", containers=("optional",)))
    model = Model(inputs, (), Body((), (), ()), {}, overridable=(port(name="w"),))
    check_names(model, {"x": VALUES, "w": VALUES})
    with pytest.raises(InputError, match=r"unknown input 'z', missing input 'x'.*\['x', 'maybe'\]"):
        check_names(model, {"z": VALUES})
    with pytest.raises(InputError, match="must be a dict"):
        check_names(model, [VALUES])
