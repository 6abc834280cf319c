"""Reads the record of a device's class, and fills it up with the rates that were fitted to Hopper.

A multiprocessor's cycle is taken to be the time in which it does as much arithmetic as Hopper's
does in one. The cost of an instruction then carries over, and the rest follows the speeds.
"""

import math
import tomllib
from dataclasses import astuple, replace
from importlib.resources import files
from typing import Any, NamedTuple

from onnx2gpu_runtime.capabilities import Capabilities, Speeds

Record = dict[str, Any]

FITTED = "hopper"
_LATENCIES = "wait", "stall", "step", "band", "result", "wave", "barrier", "serial", "code", "split"
"""Rates that are taken to be as many seconds everywhere."""
_TRAFFIC = "fill_byte", "byte"


class _Gpu(NamedTuple):
    multiprocessors: int
    speeds: Speeds

    @property
    def balance(self) -> tuple[float, ...]:
        """How much arithmetic takes as long as a wait, a byte, a matrix product and a dispatch."""
        speeds, own = self.speeds, self.speeds.arithmetic / self.multiprocessors
        per_byte = speeds.arithmetic / speeds.bandwidth
        per_product = speeds.arithmetic / (speeds.matrices or speeds.arithmetic)
        return own, per_byte, per_product, own * speeds.dispatch


def record_for(capabilities: Capabilities) -> tuple[int, Record]:
    """The number of multiprocessors, and the tables of rates."""
    (fitted, record), (typical, own) = _read(FITTED), _read(capabilities.architecture)
    cores, record = capabilities.multiprocessors, _updated(_scaled(record, fitted, typical), own)
    if not (speeds := capabilities.speeds):
        return cores, record
    if record.get("hides_multiprocessors"):
        share = speeds.arithmetic / typical.speeds.arithmetic
        cores = max(round(typical.multiprocessors * share), 1)
    measured = _Gpu(cores, replace(speeds, matrices=speeds.matrices or typical.speeds.matrices))
    return cores, _scaled(record, typical, measured)


def speeds_for(capabilities: Capabilities) -> Speeds:
    """Those of its class, scaled by the powers of two that bring them nearest to measured ones."""
    typical = _read(capabilities.architecture)[0].speeds
    pairs = zip(astuple(typical), astuple(capabilities.speeds or typical), strict=True)
    return Speeds(*(old * _rounded(new / old) if old and new else old for old, new in pairs))


def _rounded(factor: float) -> float:
    return 2.0 ** round(math.log2(factor))


def _read(architecture: str) -> tuple[_Gpu, Record]:
    path = files(__package__).joinpath(f"{architecture}.toml")
    record = tomllib.loads(path.read_text(encoding="utf-8"))
    speeds = record.pop("speeds")
    return _Gpu(speeds.pop("multiprocessors"), Speeds(**speeds)), record


def _scaled(record: Record, source: _Gpu, target: _Gpu) -> Record:
    """By powers of two: the models are rough, and a measurement's noise must not change a plan."""
    pairs = zip(target.balance, source.balance, strict=True)
    wait, byte, product, launch = (_rounded(new / old) for new, old in pairs)
    factors = dict.fromkeys(_LATENCIES, wait) | dict.fromkeys(_TRAFFIC, byte) | {"launch": launch}

    def scaled(table: Record) -> Record:
        inner = {name: scaled(x) for name, x in table.items() if isinstance(x, dict)}
        return (
            table | inner | {name: table[name] * factors[name] for name in factors.keys() & table}
        )

    record = scaled(record)
    for engine in record["matmul"].keys() - {"fma"}:
        record["matmul"][engine]["product"] *= product
    for family in ("attention", "convolution"):
        record[family]["product"] *= product
    return record


def _updated(table: Record, changes: Record) -> Record:
    return table | {
        name: _updated(table[name], x) if isinstance(x, dict) else x for name, x in changes.items()
    }
