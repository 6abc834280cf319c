"""What goes wrong around a Session: caches, memory, the device, signals, forks and exits."""

import errno
import itertools
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import onnx2gpu
from onnx2gpu_runtime import cache
from onnx2gpu_runtime.devices import device as device_module
from onnx2gpu_runtime.memory import allocator
from onnx2gpu_runtime.vulkan import commands, context, descriptors, pipelines
from onnx2gpu_runtime.vulkan.vk import lib
from tests.layer import LENT_ROWS, check_call, open_layer
from tests.processes import python
from tests.systems import is_private, needs_fork

PRELUDE = """
import atexit, os, signal, sys, threading, time
import numpy as np
import onnx2gpu
from tests.layer import LENT_ROWS, check_call, expected, feed, open_layer

def end_child():
    # Python's exit handlers but not C's, where Mesa would wait for the parent's threads.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(0)
"""


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNX2GPU_CACHE", str(tmp_path))
    return tmp_path


def run_as_a_new_process_would(monkeypatch):
    monkeypatch.setattr(device_module, "_open", {})
    check_call(open_layer())


def entries(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_two_processes_share_a_private_cache(cache_folder):
    script = "print(check_call(open_layer()).shape)"
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(python, [script] * 2, [PRELUDE] * 2)) == ["(3, 32)\n"] * 2
    without_a_compiler = "from onnx2gpu_runtime.vulkan import compiler; del compiler._compile; "
    assert python(without_a_compiler + script, PRELUDE) == "(3, 32)\n"
    assert all(map(is_private, cache_folder.rglob("*")))


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-1] + bytes([b[-1] ^ 1])]
)
def test_a_corrupt_cache_is_repaired(cache_folder, monkeypatch, damage):
    run_as_a_new_process_would(monkeypatch)
    damaged = {path: damage(data) for path, data in entries(cache_folder).items()}
    for path, data in damaged.items():
        path.write_bytes(data)
    run_as_a_new_process_would(monkeypatch)
    shaders = entries(cache_folder / "shaders")
    assert shaders and not shaders.items() & damaged.items()


@pytest.mark.parametrize(
    ("module", "function", "code"),
    [(cache.os, "fdopen", errno.ENOSPC), (tempfile, "mkstemp", errno.EROFS)],
    ids=["full", "read-only"],
)
def test_a_cache_that_takes_nothing(cache_folder, monkeypatch, module, function, code):
    def refuse(descriptor=None, *_, **__):
        if descriptor:
            os.close(descriptor)  # Or else Windows could not delete its file.
        raise OSError(code, "refused")

    monkeypatch.setattr(module, function, refuse)
    run_as_a_new_process_would(monkeypatch)
    assert not entries(cache_folder)


def test_a_cache_with_no_room_keeps_one_entry_a_shelf(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "KIND_BYTES", 0)
    monkeypatch.setattr(cache, "_path", lambda _, key: cache_folder / "a" / "b" / str(hash(key)))
    monkeypatch.setattr(pipelines.threads, "CORES", 1)
    run_as_a_new_process_would(monkeypatch)
    assert len(entries(cache_folder)) == 1


class FailingDriver:
    """Stands in for the Vulkan library, and fails one of the calls that can run out of memory."""

    FALLIBLE = ("vkAllocate", "vkCreate", "vkBind", "vkMap", "vkBegin", "vkQueueSubmit")

    def __init__(self, patch, number, result):
        self._calls, self._number, self._result = itertools.count(), number, result
        self.has_failed = False
        for module in commands, context, descriptors, allocator, pipelines:
            patch.setattr(module, "lib", self)
        patch.setattr(commands, "_queue_submit", self.vkQueueSubmit)

    def __getattr__(self, name):
        def call(*arguments):
            if next(self._calls) != self._number:
                return getattr(lib, name)(*arguments)
            self.has_failed = True
            return self._result

        return call if name.startswith(self.FALLIBLE) else getattr(lib, name)


def use(session):
    for rows in 3, LENT_ROWS, LENT_ROWS, LENT_ROWS:
        check_call(session, rows)


@pytest.mark.parametrize(
    "either_device", ["mapped", pytest.param("staged", marks=pytest.mark.slow)], indirect=True
)
def test_running_out_of_memory_at_any_call(either_device, monkeypatch):
    imports_pages = either_device.imports_pages
    for number in itertools.count():
        session, either_device.imports_pages = open_layer(), imports_pages
        with monkeypatch.context() as patch:
            driver = FailingDriver(patch, number, lib.VK_ERROR_OUT_OF_DEVICE_MEMORY)
            try:
                use(session)
            except onnx2gpu.DeviceError as error:
                assert "out of device memory" in str(error)
            else:  # Only an import may fail without a word.
                assert not (driver.has_failed and either_device.imports_pages)
        use(session)
        if not driver.has_failed:
            break
    assert number > 20


def test_an_output_larger_than_the_device(own_device):
    session = open_layer()
    own_device.allocator.largest_block = 8 << 20
    with pytest.raises(onnx2gpu.DeviceError, match="out of device memory"):
        check_call(session, 100_000)
    check_call(session)
    check_call(open_layer())


def test_too_many_allocations(own_device):
    limits = own_device.context.adapter.limits
    most, limits.maxMemoryAllocationCount = limits.maxMemoryAllocationCount, 30
    sessions = []
    try:
        with pytest.raises(onnx2gpu.DeviceError, match="at most 30 blocks"):
            for _ in range(30):
                sessions.append(open_layer())
                check_call(sessions[-1])
        for session in sessions:
            session.close()
        check_call(open_layer())
    finally:
        limits.maxMemoryAllocationCount = most


@pytest.mark.parametrize("function", ["_queue_submit", "_fence_status"])
def test_a_lost_device(own_device, monkeypatch, function):
    session, bystander = open_layer(), open_layer()
    use(session)
    kept = check_call(session, LENT_ROWS)
    original = kept.copy()
    with monkeypatch.context() as patch, pytest.raises(onnx2gpu.DeviceError, match="was lost"):
        patch.setattr(commands, function, lambda *_: lib.VK_ERROR_DEVICE_LOST)
        check_call(session)
    for victim in session, bystander:
        with pytest.raises(onnx2gpu.DeviceError, match="open a new Session"):
            check_call(victim)
    use(open_layer())
    use(session.with_device(None))
    session.close()
    assert (kept == original).all()


def interrupt(session, rows, place):
    """Raise Ctrl-C's exception at one of the places in a call where Python would. Counts them."""
    passed = itertools.count()

    def watch(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("onnx2gpu")
        if event in ("call", "c_return") and is_ours and next(passed) == place:
            raise KeyboardInterrupt

    sys.setprofile(watch)
    try:
        with suppress(KeyboardInterrupt):
            check_call(session, rows, seed=1)
    finally:
        sys.setprofile(None)
    return next(passed)


# Python reports an interrupt inside a finalizer and goes on.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("tries", [25, pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("earlier", "rows"),
    [([], 3), ([3], 3), ([41], 43), ([LENT_ROWS] * 2, LENT_ROWS), ([13_000], 13_000)],
    ids=["first", "repeated", "new-shape", "lent", "large"],
)
def test_ctrl_c_anywhere_in_a_call(own_device, earlier, rows, tries):
    def attempt(place):
        session = open_layer()
        for each in earlier:
            check_call(session, each)
        places = interrupt(session, rows, place)
        with ThreadPoolExecutor(1) as other_thread:  # It would hang on a lock left held.
            other_thread.submit(check_call, session, rows, seed=2).result()
        return places

    places = min(attempt(None), attempt(None))
    assert places > 20
    for place in range(0, places, 1 + places // tries):
        attempt(place)


def test_ctrl_c_in_an_endless_loop():
    script = """
        from tests.text_models import parse
        session = onnx2gpu.Session(parse('''
            endless (float[4096] x, bool go) => (float[4096] y) {
                y = Loop("", go, x) <body = step (int64 i, bool c, float[4096] a)
                        => (bool d, float[4096] b) { d = Identity(c) b = Neg(a) }>
            }'''))
        x = np.ones(4096, np.float32)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
            session.run(None, {"x": x, "go": np.array(True)})
        except KeyboardInterrupt:
            print(session.run(None, {"x": x, "go": np.array(False)})[0].sum())
        check_call(open_layer())
    """
    assert python(script, PRELUDE) == "4096.0\n"


@needs_fork
def test_use_after_fork_is_an_error_even_with_locks_held():
    script = """
        session = open_layer()
        check_call(session)
        array = session.upload("x", feed()["x"])
        executor, held = session._executor, threading.Event()
        def hold():
            with executor.segments._lock, executor.device.arrays._lock:
                with executor.device.transfers._lock, executor.device.context.queue_lock:
                    held.set()
                    os.read(reading, 1)
        reading, writing = os.pipe()
        threading.Thread(target=hold).start()
        held.wait()
        if os.fork() == 0:
            for use in (
                open_layer,
                array.numpy,
                lambda: check_call(session),
                lambda: check_call(session, 9),
                lambda: session.run(["top"], feed()),
                lambda: session.upload("x", feed()["x"]),
                lambda: session.profile(feed()),
            ):
                try:
                    use()
                except onnx2gpu.DeviceError as error:
                    print("fork" in str(error), end=" ")
            session.close()
            del array
            end_child()
        os.write(writing, b"!")
        print(os.wait()[1], check_call(session).shape)
    """
    assert python(script, PRELUDE) == "True " * 7 + "0 (3, 32)\n"


@needs_fork
def test_outputs_survive_a_fork_on_both_sides():
    script = """
        session = open_layer()
        for _ in range(5):
            y = check_call(session, LENT_ROWS)
        reading, writing = os.pipe()
        if os.fork() == 0:
            os.read(reading, 1)
            print(np.array_equal(y, expected(LENT_ROWS)))
            y[:] = -1
            end_child()
        for seed in range(1, 8):
            y[:] = -2
            y = check_call(session, LENT_ROWS, seed)
        os.write(writing, b"!")
        print(os.wait()[1], np.array_equal(y, expected(LENT_ROWS, seed)))
    """
    assert python(script, PRELUDE) == "True\n0 True\n"


def test_closing_while_threads_call():
    session = open_layer()

    def call_until_closed(seed):
        with pytest.raises(onnx2gpu.Error, match="the session is closed"):
            for count in itertools.count():
                check_call(session, 3 + count % 4, seed)
                if (seed, count) == (0, 20):
                    session.close()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call_until_closed, range(4)))
    check_call(open_layer())


def test_exit_with_everything_alive_and_a_daemon_thread_calling():
    script = """
        atexit.register(lambda: print(np.array_equal(y, expected(LENT_ROWS))))  # It runs last.
        session, started = open_layer(), threading.Event()
        for _ in range(4):
            y = check_call(session, LENT_ROWS)
        array = session.upload("x", feed()["x"])
        def work():
            try:
                while True:
                    check_call(session, 20_000)
                    started.set()
            except onnx2gpu.DeviceError:
                pass
        threading.Thread(target=work, daemon=True).start()
        started.wait()
    """
    assert python(script, PRELUDE) == "True\n"


def test_a_thread_that_outlives_the_main_one():
    script = """
        def serve():
            threading.main_thread().join()
            print(check_call(open_layer(), 20_000).shape)
        threading.Thread(target=serve).start()
    """
    assert python(script, PRELUDE) == "(20000, 32)\n"
