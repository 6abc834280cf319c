"""Many threads, many calls and many Sessions."""

import gc
import mmap
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from onnx2gpu_runtime.vulkan import commands, vk
from tests.layer import LENT_ROWS, check_call, expected, feed, open_layer

THREADS = 8


@pytest.mark.parametrize("count", [1, 3, THREADS])
def test_eight_threads(own_device, count):
    sessions, start = [open_layer() for _ in range(count)], threading.Barrier(THREADS)
    lengths = [1, 2, 7, 40, *[LENT_ROWS] * 8, 13_000, 3]

    def work(thread):
        start.wait()
        session = sessions[thread % count]
        calls = [(rows, thread + turn) for turn, rows in enumerate(lengths)]
        results = [check_call(session, *call) for call in calls]
        for y, call in zip(results, calls, strict=True):
            assert np.array_equal(y, expected(*call))

    with ThreadPoolExecutor(THREADS) as pool:
        list(pool.map(work, range(THREADS)))


def test_other_threads_run_while_one_waits_for_the_device(monkeypatch):
    """Python is told never to switch threads, so only releasing the GIL lets the watcher in."""
    waiting, seen, stop = [], [], threading.Event()
    block = commands.Stream._block

    def watched(stream):
        waiting.append(True)
        result = block(stream)
        waiting.clear()
        return result

    def watch():
        while not stop.wait(0.0001):
            seen.extend(waiting)

    monkeypatch.setattr(commands, "_POLL_SECONDS", 0)
    monkeypatch.setattr(commands.Stream, "_block", watched)
    session, inputs, interval = open_layer(), feed(20_000), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    threading.Thread(target=watch).start()
    try:
        assert any(session.run(None, inputs) and seen for _ in range(1000))
    finally:
        stop.set()
        sys.setswitchinterval(interval)


def usage(device):
    """Bytes on the device, Vulkan objects, threads, Python's blocks and resident bytes."""
    gc.collect()
    handles = sum(type(item) is vk.Handle for item in gc.get_objects())
    statistics = Path("/proc/self/statm")
    pages = int(statistics.read_text().split()[1]) if sys.platform == "linux" else 0
    counts = device.allocated_bytes, handles, threading.active_count()
    return counts, sys.getallocatedblocks(), pages * mmap.PAGESIZE


def assert_flat(device, step, warm_up, count):
    for number in range(warm_up):
        step(number)
    counts, blocks, resident = usage(device)
    for number in range(count):
        step(number)
    later_counts, later_blocks, later_resident = usage(device)
    assert later_counts == counts
    assert later_blocks - blocks < 1000
    assert later_resident - resident < 8 << 20


@pytest.mark.parametrize("count", [3000, pytest.param(100_000, marks=pytest.mark.slow)])
def test_memory_is_flat_over_many_calls(own_device, count):
    session = open_layer()

    def call(number):
        check_call(session, LENT_ROWS if number % 100 < 5 else 1 + number % 4, number)
        if number % 10 == 0:
            session.run(None, feed(), on_device=True)[0].numpy()

    assert_flat(own_device, call, 300, count)


@pytest.mark.parametrize("count", [30, pytest.param(500, marks=pytest.mark.slow)])
def test_memory_is_flat_over_many_sessions(own_device, count):
    def open_and_close(number):
        with open_layer() as session:
            for _ in range(4):
                check_call(session, LENT_ROWS, number)

    assert_flat(own_device, open_and_close, 10, count)
