import copy

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from onnx2gpu_runtime.errors import InputError
from onnx2gpu_runtime.memory import array_pool
from onnx2gpu_runtime.memory.arrays import join
from onnx2gpu_runtime.plan import Role
from onnx2gpu_runtime.running.workspace import Workspace
from tests.runtime.plans import chain, extents, program, ramp, run


def keeper(device):
    return program(device, chain(output=Role.DEVICE_OUTPUT))


@pytest.mark.parametrize("shape", [(), (2, 0), (3, 5), (1_200_000,)])
def test_an_array_feeds_another_workspace(either_device, shape):
    x = ramp(*shape)
    array = run(Workspace(either_device), keeper(either_device), x)
    assert (array.shape, array.dtype) == (shape, np.float32)
    assert_array_equal(run(Workspace(either_device), program(either_device, chain()), array), x + 4)
    assert_array_equal(array.numpy(), x + 2, strict=True)


def test_a_loop_reuses_its_recordings(own_device):
    workspace, step = Workspace(own_device), keeper(own_device)
    sizes, state = extents(step.plan, (10,)), ramp(10)
    for _ in range(50):
        (state,) = workspace.run(step, sizes, [state])
    assert_array_equal(state.numpy(), ramp(10) + 100)
    assert workspace.recorded <= 3


def test_live_arrays_never_share_memory(device):
    workspace, step = Workspace(device), keeper(device)
    arrays = [run(workspace, step, ramp(3) + k) for k in range(150)]
    assert_array_equal([a.numpy() for a in arrays], [ramp(3) + k + 2 for k in range(150)])


def test_the_pool_is_bounded_and_recordings_do_not_pin_it(own_device, monkeypatch):
    monkeypatch.setattr(array_pool, "_IDLE_BYTES", 2 << 20)
    workspace, step, x = Workspace(own_device), keeper(own_device), ramp(1 << 18)
    arrays = [run(workspace, step, x) for _ in range(8)]
    held = own_device.allocated_bytes
    arrays.clear()
    assert own_device.allocated_bytes <= held - 6 * x.nbytes
    assert_array_equal(run(workspace, step, x).numpy(), x + 2)


def test_size_classes_waste_little():
    for nbytes in [*range(32, 9000, 32), 1 << 20, (1 << 20) + 32]:
        assert nbytes <= array_pool.size_class(nbytes) < max(1.25 * nbytes, nbytes + 256)


def test_misuse(device, own_device):
    array = run(Workspace(device), keeper(device), ramp(3))
    with pytest.raises(InputError, match="another device"):
        run(Workspace(own_device), keeper(own_device), array)
    with pytest.raises(InputError, match="cannot be pickled"):
        copy.copy(array)


def test_numpy_and_python_see_the_elements(device):
    x = np.float32([[1, 2], [9, 3]])
    y, zero = (join(device.arrays, [item], item.shape) for item in (x, np.array(0)))
    assert np.argmax(y) == 2
    np.testing.assert_array_equal(np.asarray(y, np.int8), x.astype(np.int8), strict=True)
    np.testing.assert_array_equal(np.array([y, y]), np.array([x, x]), strict=True)
    assert np.array([zero, zero]).tolist() == [0, 0]
    assert (y == 9).tolist() == [[False, False], [True, False]]
    assert (1 + y * y).tolist() == [[2, 5], [82, 10]]
    assert (bool(zero), int(zero), float(zero)) == (False, 0, 0.0)
    with pytest.raises(ValueError, match="ambiguous"):
        bool(y)
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(y, copy=False)
    with pytest.raises(InputError, match="never changes"):
        y += 1
