"""What the cost models know of a class of GPU. Each class is a TOML file in this folder.

Times are in Hopper's cycles, and `records.py` carries them over to the other classes.
`benchmarks/fit_costs.py` fits the rates to a device.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from onnx2gpu.targets.records import FITTED, record_for, speeds_for
from onnx2gpu_runtime.capabilities import Capabilities, Speeds

_LEAST_CORES_WITH_CACHE = 100


class Multiprocessor(NamedTuple):
    subgroup: int
    """Threads that run in step."""
    registers: int
    thread_registers: int
    """The most that one thread can have."""
    shared_vectors: int
    threads: int
    """The most that can be resident."""
    resident_threads: int
    """How many are, in a kernel that needs few registers."""
    busy_threads: int
    """So many hide the latency of memory in a streaming kernel."""
    hoists_loads: bool
    """Whether its compiler starts all the loads of an unrolled loop at once, even if they spill."""
    held_vectors: float
    """Of a thread. A sum's loops over more stay rolled, or a compiler would keep them all."""
    window_registers: int
    """For the address and the bounds of a window's load, beyond what the fitted rates count."""
    prefetched_results: int
    """The most of a thread's vectors whose epilogues may ask for their operands together."""
    stacked_warps: int
    """The most that may share out the pixels of a convolution's tile before the compiler spills."""


class MatmulRates(NamedTuple):
    launch: float
    group: float
    wave: float
    step: float
    wait: float
    skew: float
    cache: float
    band: float
    result: float
    serial: float
    load_byte: float
    gather: float
    address: float
    window: float
    in_period: float
    copy: float
    convert: float
    unpack: float
    fill_byte: float
    window_reuse: float
    product: float
    staged_byte: float
    stored: float
    split: float
    partial: float
    spill: float
    registers: float
    limbs: float
    transient: float
    code: float
    overlap: float


class WindowRates(NamedTuple):
    launch: float
    code: float
    load: float
    load_byte: float
    operation: float
    exchange: float
    barrier: float
    crowding: float


class PatchRates(NamedTuple):
    launch: float
    product: float
    """A factor on the cycles that the tile's own model gives."""
    code: float
    load: float
    operation: float
    pixel: float
    wave: float


class ReduceRates(NamedTuple):
    launch: float
    wait: float
    shuffle: float
    barrier: float
    partner: float
    vector: float
    revisit: float
    scatter: float
    exchange: float
    thread: float
    split: float
    arrival: float


class MatvecRates(NamedTuple):
    launch: float
    wait: float
    barrier: float
    byte: float
    quantized: float
    dense: float
    product: float
    a: float
    term: float
    shuffle: float
    thread: float
    code: float
    serial: float
    registers: float
    held: float
    held_a: float
    spill: float
    overlap: float


class DecodeRates(NamedTuple):
    launch: float
    wait: float
    key: float
    product: float
    softmax: float
    merge: float
    warp: float
    serial: float
    vector: float
    code: float
    split: float
    partial: float
    thread: float
    registers: float
    spill: float


class AttentionRates(NamedTuple):
    launch: float
    product: float
    logit: float
    read: float
    move: float
    step: float
    barrier: float
    serial: float
    ends: float
    band: float
    result: float
    registers: float
    spill: float
    overlap: float


class ConvolutionRates(NamedTuple):
    launch: float
    product: float
    read: float
    weight: float
    move: float
    convert: float
    fill_byte: float
    stall: float
    address_registers: float
    step: float
    wait: float
    serial: float
    wave: float
    band: float
    result: float
    stored: float
    staged_byte: float
    split: float
    partial: float
    code: float
    registers: float
    spill: float
    overlap: float


class FmaAttentionRates(NamedTuple):
    launch: float
    product: float
    read: float
    move: float
    logit: float
    row: float
    step: float
    serial: float
    ends: float
    registers: float
    held: float
    spill: float


class RecurrentRates(NamedTuple):
    launch: float
    bytes_per_cycle: float
    products_per_cycle: float
    """For a multiprocessor, as is the last."""
    product: float
    partial: float
    """For a thread, as is the last."""
    held_weights: int
    """What a thread has registers for, beside its sums."""


class Cache(NamedTuple):
    """The last level, in bytes. Zeros turn prefetching off."""

    size: int = 0
    prefetch: int = 0
    """What comes from memory in the time of a short dispatch."""


@dataclass(frozen=True, eq=False)
class Target:
    """A device's limits, with the figures of its class."""

    capabilities: Capabilities
    cores: int
    """How many multiprocessors it has."""
    speeds: Speeds
    multiprocessor: Multiprocessor
    cache: Cache
    matmul: dict[str, MatmulRates]
    """By `Engine.name`."""
    window: WindowRates
    patch: PatchRates
    reduce: ReduceRates
    recurrent: RecurrentRates
    matvec: MatvecRates
    decode: DecodeRates
    attention: AttentionRates
    convolution: ConvolutionRates
    fma_attention: FmaAttentionRates


@cache
def target_for(capabilities: Capabilities) -> Target:
    cores, data = record_for(capabilities)
    # Unknown devices take the fitted record too, but have no such cache.
    is_fitted = capabilities.architecture == FITTED and cores >= _LEAST_CORES_WITH_CACHE
    return Target(
        capabilities,
        cores,
        speeds_for(capabilities),
        Multiprocessor(**data["multiprocessor"]),
        Cache(**data["cache"]) if is_fitted else Cache(),
        {engine: MatmulRates(**rates) for engine, rates in data["matmul"].items()},
        WindowRates(**data["window"]),
        PatchRates(**data["patch"]),
        ReduceRates(**data["reduce"]),
        RecurrentRates(**data["recurrent"]),
        MatvecRates(**data["matvec"]),
        DecodeRates(**data["decode"]),
        AttentionRates(**data["attention"]),
        ConvolutionRates(**data["convolution"]),
        FmaAttentionRates(**data["fma_attention"]),
    )
