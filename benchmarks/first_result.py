"""The process that `benchmarks.overhead` times. It prints where its time went, as JSON.

    python -m benchmarks.first_result [MODEL.bin FEED.npz OUT.npy [tune]]

Without arguments, it only opens the device.
"""

import json
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_seconds: dict[str, float] = defaultdict(float)


@contextmanager
def _timed(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    _seconds[name] += time.perf_counter() - start


def _time_method(owner: type, method: str, name: str) -> None:
    original: Callable[..., Any] = getattr(owner, method)
    setattr(owner, method, _timed(name)(original))


def main(model: str = "", feed: str = "", out: str = "", tune: str = "") -> None:
    with _timed("imports_s"):
        import numpy as np

        from onnx2gpu import Session
        from onnx2gpu_runtime.devices.device import open_device
    if not model:
        with _timed("device_s"):
            open_device()
    else:
        with _timed("open_s"):  # The device opens while the model and the compiler load.
            session = Session(model, tune=bool(tune))

        from onnx2gpu.execution.segment_cache import SegmentCache
        from onnx2gpu_runtime.running.program import Program

        _time_method(SegmentCache, "prepare", "plan_s")
        _time_method(Program, "__init__", "pipelines_weights_s")
        with _timed("call_s"):
            np.save(out, session.run(None, dict(np.load(feed)))[0])
        # Each of these lies inside the one before.
        _seconds["call_s"] -= _seconds["plan_s"]
        _seconds["plan_s"] -= _seconds["pipelines_weights_s"]
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps({**_seconds, "peak_mb": peak_kib * 1024 / 1e6}))


if __name__ == "__main__":
    main(*sys.argv[1:])
