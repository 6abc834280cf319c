"""Threads, signals, the end of the process, and memory."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnx2gpu.provider.versions import OLDEST_RUNTIME
from tests.processes import python
from tests.provider.sessions import model, normal, session
from tests.validation import ROOT

PRELUDE = """
import numpy as np
from tests.provider.sessions import model, normal, onnxruntime, session
double, x = model("g (float[2048] x) => (float[2048] y) { y = Add(x, x) }"), normal(2048)
def megabytes(field="VmRSS"):
    return int(open("/proc/self/status").read().split(field + ":")[1].split()[0]) / 1e3
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc, or sets a timer")


def test_threads_share_sessions_and_open_their_own():
    double = model("g (float[2048] x) => (float[2048] y) { y = Add(x, x) }")
    shared = session(double)

    def work(number):
        opened = shared if number % 2 else session(double)
        for x in normal(2048) * np.arange(number, number + 30, dtype=np.float32)[:, None]:
            np.testing.assert_array_equal(opened.run(None, {"x": x})[0], 2 * x)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(8)))


@on_linux
def test_a_signal_at_any_moment_arrives_as_itself_and_the_process_ends_cleanly():
    script = """
    import signal, sys
    opened = session(double)
    opened.run(None, {"x": x})
    handlers = {KeyboardInterrupt: signal.default_int_handler, SystemExit: lambda *_: sys.exit(5)}
    for step in range(400):
        kind = list(handlers)[step % 2]
        signal.signal(signal.SIGALRM, handlers[kind])
        try:
            signal.setitimer(signal.ITIMER_REAL, 1e-6 * (step + 1))
            while True:
                opened.run(None, {"x": x})
        except kind as error:
            assert error.args == ((5,) if kind is SystemExit else ())
        assert (opened.run(None, {"x": x})[0] == 2 * x).all()

    # These are released only after the interpreter has begun to end.
    sys.kept = [opened, opened.io_binding(), onnxruntime.OrtValue.ortvalue_from_numpy(x, "gpu")]
    sys.kept.append(sys.kept)
    print("done")
    """
    assert python(script, PRELUDE) == "done\n"


@on_linux
@pytest.mark.slow
def test_weights_are_not_copied():
    script = """
    import onnx, tempfile
    session(double).run(None, {"x": x})
    text = "g (float[1, 4096] x) => (float[1, 8192] y) { y = MatMul(x, w) }"
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        onnx.save(model(text, w=np.ones((4096, 8192), "f4")), path)
        for opener in (onnxruntime.InferenceSession, session):
            before = megabytes()
            open("/proc/self/clear_refs", "w").write("5")  # This resets the peak.
            opened = opener(path)
            print(megabytes("VmHWM") - before, megabytes() - before)
            del opened
    """
    cpu_peak, _, peak, held = map(float, python(script, PRELUDE).split())
    assert peak <= cpu_peak + 10 and held <= 134 + 10


@on_linux
@pytest.mark.slow
def test_memory_is_flat_over_a_thousand_sessions():
    script = """
    import gc
    text = "g (float[1, 256] x) => (float[1, 256] y) { y = MatMul(x, w) }"
    proto = model(text, w=normal(256, 256))
    for count in (200, 1000):
        for _ in range(count):
            session(proto).run(None, {"x": x[None, :256]})
        gc.collect()
        print(megabytes())
    """
    before, after = map(float, python(script, PRELUDE).split())
    assert after - before < 2


@pytest.mark.slow
def test_the_oldest_onnx_runtime(tmp_path):
    requirement = "onnxruntime=={}.{}.0".format(*OLDEST_RUNTIME)
    install = ["pip", "install", "--quiet", "--no-deps", "--target", tmp_path, requirement]
    subprocess.run([sys.executable, "-m", *install], check=True)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "pytest", "-m", "not slow", "tests/provider"]
    # Its CPU is the oracle of random graphs, and cannot normalise a row with a large mean.
    command += ["-k", "not random_graphs"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": path}, check=True)
