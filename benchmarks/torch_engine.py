"""PyTorch as the engine to beat: replayed as a CUDA graph, and without TF32."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch
from torch.fx.experimental.optimization import fuse

from benchmarks.measuring import Array, warm_seconds, warm_up

_CALLS_PER_GRAPH = 10
_REPLAYS = 7

torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False


def captured(work: Callable[[], torch.Tensor]) -> tuple["torch.cuda.CUDAGraph", torch.Tensor]:
    """The graph of some work, and the tensor that each replay fills."""
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(3):
                work()
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = work()
    return graph, result


def device_seconds(work: Callable[[], torch.Tensor], device: str) -> float:
    """The device's time for one call, among several in a graph so that its launch is left out."""
    if device == "cpu":
        return warm_seconds(work, 0.01)

    def several() -> torch.Tensor:
        for _ in range(_CALLS_PER_GRAPH - 1):
            work()
        return work()

    graph, _ = captured(several)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)

    def replay_seconds() -> float:
        graph.replay()  # The device is still busy with this one when the next is launched.
        start.record()
        graph.replay()
        end.record()
        torch.cuda.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    warm_up(replay_seconds)
    return float(np.median([replay_seconds() for _ in range(_REPLAYS)])) / _CALLS_PER_GRAPH


def _rehearsed(work: Callable[[], torch.Tensor]) -> torch.Tensor:
    """On a thread of its own, with which the algorithms that cuDNN chose are forgotten."""
    torch.backends.cudnn.benchmark = False
    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(torch.no_grad()(work)).result()
    torch.backends.cudnn.benchmark = True
    return result


def network_call(
    net: torch.nn.Module,
    arrays: Sequence[Array],
    half: bool,
    compiled: bool = False,
    device: str = "cuda",
) -> Callable[[], Array]:
    """From NumPy arrays to a fresh one, with batch norm folded and pinned transfers.

    It is compiled at once. cuDNN times its algorithms in the first call, which needs a quiet GPU.
    """
    torch.set_grad_enabled(False)
    dtype = torch.half if half else torch.float
    is_image = arrays[0].ndim == 4
    layout = torch.channels_last if half and is_image else torch.contiguous_format
    if any(isinstance(m, torch.nn.BatchNorm2d) for m in net.modules()):
        net = fuse(net)
    net = net.to(device, dtype, memory_format=layout)

    def forward(*inputs: torch.Tensor) -> torch.Tensor:
        cast = [t.to(dtype, memory_format=layout) if t.is_floating_point() else t for t in inputs]
        return net(*cast).float()

    if compiled:
        forward = torch.compile(forward, dynamic=False, options={"freezing": True})
    if device == "cpu":
        return lambda: forward(*map(torch.from_numpy, arrays)).numpy()

    hosts = [torch.from_numpy(x).pin_memory() for x in arrays]
    devices = [host.cuda() for host in hosts]
    host_y = torch.empty(_rehearsed(lambda: forward(*devices)).shape).pin_memory()
    capture = cache(lambda: captured(lambda: forward(*devices)))
    uploads = list(zip(arrays, [host.numpy() for host in hosts], hosts, devices, strict=True))
    array_y = host_y.numpy()

    def call() -> Array:
        graph, device_y = capture()
        for x, array_x, host_x, device_x in uploads:
            np.copyto(array_x, x)
            device_x.copy_(host_x, non_blocking=True)
        graph.replay()
        host_y.copy_(device_y, non_blocking=True)
        torch.cuda.synchronize()
        return array_y.copy()

    return call
