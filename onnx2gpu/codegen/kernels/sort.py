"""Sorting: blocks in shared memory, and then merges of several sorted runs at a time.

An entry is a key and its position, so no two are equal. A run keeps only as many entries as
the result needs.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from onnx2gpu.codegen.functions import Function
from onnx2gpu.codegen.source import Code, Source
from onnx2gpu.graph.dtypes import INT32, UINT32
from onnx2gpu.graph.movement import Position, unflatten_position
from onnx2gpu.graph.sizes import Size, ceil_div, hint, power_of_two_within, product, smaller
from onnx2gpu.graph.tensor import Tensor
from onnx2gpu.planner.positions import LANE, variable
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu.planner.storage import Storage
from onnx2gpu.planner.values import Apply, Load, Provided, Value
from onnx2gpu_runtime.plan import Role

BLOCK = 1024
"""Entries that a workgroup sorts. They fill the least shared memory that a device may have."""
MANY_WAYS, FEW_WAYS = 16, 4
"""Runs that one dispatch merges into one. Many save dispatches, and few save searches."""
FEW_ENTRIES = 50_000
MERGE_THREADS = 128


@dataclass(frozen=True)
class Runs:
    """The rows, cut into sorted pieces of `span` elements each."""

    keys: Tensor
    wanted: Size
    span: int

    @property
    def rows(self) -> Size:
        return product(self.keys.shape[:-1])

    @property
    def length(self) -> Size:
        return self.keys.shape[-1]

    @property
    def is_final(self) -> bool:
        return self.length <= self.span

    @property
    def count(self) -> Size:
        return 1 if self.is_final else ceil_div(self.length, self.span)

    @property
    def kept(self) -> Size:
        return self.wanted if self.is_final else smaller(self.wanted, self.span)

    @property
    def words(self) -> int:
        """Of an entry."""
        return 2 * self.keys.dtype.itemsize // UINT32.itemsize

    @property
    def row(self) -> Position:
        return unflatten_position(variable("row", self.rows), self.keys.shape[:-1])

    @property
    def word(self) -> Position:
        """Any word of any entry, in their storage."""
        limits = self.rows, self.count, self.kept, self.words
        return tuple(map(variable, ("row", "run", "rank", LANE), limits))


def write(spec: KernelSpec) -> Iterator[Code]:
    source = Source(spec.capabilities)
    (keys,) = spec.result.inputs
    length = keys.shape[-1]
    room = hint(length) if isinstance(length, int) else 4 * hint(length)
    runs = Runs(keys, spec.result.shape[-1], min(BLOCK, 1 << (room - 1).bit_length()))

    key = spec.evaluator().value(keys, (*runs.row, variable("position", length)))
    Function(source, "load_key", ["row", "position"], 0, 1).returns(key)
    storage = _write_store(spec, source, runs)
    entries = max(runs.span, 2 * MERGE_THREADS)
    capabilities = spec.capabilities
    most = 64 if capabilities.software else capabilities.max_threads
    threads = power_of_two_within(min(entries // 2, most))
    groups = ceil_div(runs.rows * runs.count, entries // runs.span)
    yield source.render(
        "sort", groups, threads, capabilities.subgroup_size, runs=runs, entries=entries
    )

    while not runs.is_final:
        slots = runs.rows * runs.count * runs.kept
        ways = MANY_WAYS if hint(slots) <= FEW_ENTRIES else FEW_WAYS
        source = Source(capabilities)
        merged = Runs(keys, runs.wanted, runs.span * ways)
        entry = Load(UINT32, storage, storage.address(runs.word), ())
        load = Function(source, "load_entry", ["row", "run", "rank"], runs.word[-1], runs.words)
        load.returns(entry)
        storage = _write_store(spec, source, merged)
        yield source.render(
            "merge",
            ceil_div(slots, MERGE_THREADS),
            MERGE_THREADS,
            runs=runs,
            merged=merged,
            ways=min(ways, runs.count) if isinstance(runs.count, int) else ways,
        )
        runs = merged


def _write_store(spec: KernelSpec, source: Source, runs: Runs) -> Storage:
    """The last dispatch stores only the position, which is an entry's first word."""
    parameters = ["row", "run", "rank", f"uint entry[{runs.words}]"]
    if runs.is_final:
        storage = spec.storage
        position = (*runs.row, variable("rank", runs.kept))
        function = Function(source, "store", parameters, 0, 1)
        value: Value = Apply(INT32, "cast", (Provided(UINT32, "entry", varies=False),))
    else:
        storage = Storage(Role.SCRATCH, UINT32, (runs.rows, runs.count, runs.kept, runs.words))
        position = runs.word
        function = Function(source, "store", parameters, position[-1], runs.words)
        value = Provided(UINT32, "entry")
    function.stores(value, storage, storage.address(position), ())
    return storage
