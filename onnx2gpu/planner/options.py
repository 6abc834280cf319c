"""What a plan depends on, besides its graph."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32, DType
from onnx2gpu.targets import Target, target_for
from onnx2gpu_runtime.capabilities import Capabilities


@dataclass(frozen=True)
class Options:
    capabilities: Capabilities
    half: bool = False
    """Whether to store float32 tensors in half precision."""
    wide: frozenset[str] = frozenset()
    """The nodes that need float32's range or digits."""
    is_decoder: bool = False
    """Whether plans for one row and for many must share the weights, which fill most memory."""
    tuned: Mapping[str, str] = field(default_factory=dict)
    """For a `Choice.key`, the candidate to take."""

    @property
    def target(self) -> Target:
        return target_for(self.capabilities)

    def in_half(self, dtype: DType, nodes: Iterable[str]) -> bool:
        """Whether some nodes may round tensors of a type to half precision."""
        allowed = dtype == FLOAT16 or (dtype == FLOAT32 and self.half)
        return allowed and self.wide.isdisjoint(nodes)
