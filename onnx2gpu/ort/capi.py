"""What ONNX Runtime defines in its compiled core: options, exceptions and global functions."""

import logging
import sys
from dataclasses import dataclass, field
from enum import IntEnum

from onnx2gpu.ort.providers import CPU, VULKAN
from onnx2gpu_runtime.errors import DeviceError, Error, InputError, ModelError, UnsupportedError

# Libraries reach these names through both of ONNX Runtime's submodules.
_pybind_state = onnxruntime_pybind11_state = sys.modules[__name__]

Fail = Error
InvalidArgument = NoSuchFile = InputError
InvalidGraph = InvalidProtobuf = ModelError
NotImplemented = UnsupportedError
EPFail = RuntimeException = DeviceError

_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


class GraphOptimizationLevel(IntEnum):
    """Has no effect: every model is fused."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Has no effect: independent dispatches always overlap."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """Has no effect."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass
class _Options:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    _entries: dict[str, str] = field(default_factory=dict)

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise RuntimeError(f"there is no configuration entry {key!r}")
        return self._entries[key]


@dataclass
class SessionOptions(_Options):
    """Profiling and the lengths of dimensions take effect. The rest is only kept."""

    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    dimensions: dict[str, int] = field(default_factory=dict)

    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    optimized_model_filepath: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True

    def add_free_dimension_override_by_name(self, name: str, length: int) -> None:
        """Fix the length of every open dimension that has this name."""
        if not hasattr(length, "__index__") or length < 0:
            raise InputError(f"the dimension {name!r} cannot have the length {length!r}")
        self.dimensions[name] = int(length)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keep a setting, which has no effect."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """Read a setting back."""
        return self._entry(key)


@dataclass
class RunOptions(_Options):
    """While `terminate` is set, calls with these options fail to start. The rest is only kept."""

    terminate: bool = False
    only_execute_path_to_fetches: bool = False

    def add_run_config_entry(self, key: str, value: str) -> None:
        """Keep a setting, which has no effect."""
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        """Read a setting back."""
        return self._entry(key)


def get_available_providers() -> list[str]:
    """Most libraries insist on the CPU's provider, so it is listed, and runs on the device too."""
    return [VULKAN, CPU]


def get_device() -> str:
    """Not plain "GPU", which libraries take to mean CUDA."""
    return "GPU-VULKAN"


def set_default_logger_severity(severity: int) -> None:
    """Set the level of the "onnx2gpu" logger, from 0 for everything to 4 for fatal errors."""
    if severity not in range(len(_LEVELS)):
        raise InputError(f"severity must be from 0 to {len(_LEVELS) - 1}, not {severity!r}")
    logging.getLogger("onnx2gpu").setLevel(_LEVELS[severity])


def disable_telemetry_events() -> None:
    """There is no telemetry to disable."""
