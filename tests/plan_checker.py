"""Proves that a plan has no races and fits a device, from what the runtime is given."""

from itertools import accumulate, combinations

from onnx2gpu.codegen.executable import Executable
from onnx2gpu_runtime.plan import MAX_CONSTANTS, Role
from tests.shared_memory import shared_bytes

MAX_GRID_ROWS = 65_535
STARTS_FILLED = {Role.INPUT, Role.WEIGHT, Role.COUNTERS, Role.STATUS}


def stages(plan):
    """For each dispatch, how many barriers precede it."""
    return list(accumulate(int(dispatch.barrier) for dispatch in plan.dispatches))


def lifetimes(plan):
    """For each buffer in the arena, the stages from its first use to its last."""
    spans = {}
    for stage, dispatch in zip(stages(plan), plan.dispatches, strict=True):
        for binding in dispatch.bindings:
            if plan.buffers[binding.buffer].role is Role.SCRATCH:
                first = spans.get(binding.buffer, [stage])[0]
                spans[binding.buffer] = range(first, stage + 1)
    return spans


def live_buffers(plan):
    """For each stage, the buffers of the arena that are in use."""
    spans = lifetimes(plan)
    return [[b for b, span in spans.items() if stage in span] for stage in set(stages(plan))]


def peak_live_bytes(plan, extents):
    return max(sum(extents.nbytes[buffer] for buffer in live) for live in live_buffers(plan))


def check_plan(plan, extents, capabilities, has_live_sizes=False):
    check_barriers(plan)
    check_arena(plan, extents, capabilities)
    check_limits(plan, extents, capabilities, has_live_sizes)


def check_barriers(plan):
    last_read, last_write = {}, {}
    for stage, dispatch in zip(stages(plan), plan.dispatches, strict=True):
        for buffer, _, writes, _ in dispatch.bindings:
            role = plan.buffers[buffer].role
            assert last_write.get(buffer) != stage, "no barrier after a write"
            if writes:
                assert last_read.get(buffer) != stage, "no barrier between a read and a write"
                assert role not in (Role.INPUT, Role.WEIGHT), "a write to what must not change"
            else:
                assert role in STARTS_FILLED or buffer in last_write, "a read before any write"
        for binding in dispatch.bindings:
            (last_write if binding.writes else last_read)[binding.buffer] = stage
    assert last_write.keys() >= set(plan.outputs), "an output is never written"


def check_arena(plan, extents, capabilities):
    for live in live_buffers(plan):
        spans = sorted((extents.offsets[b], extents.offsets[b] + extents.nbytes[b]) for b in live)
        for start, end in spans:
            assert start % capabilities.alignment == 0
            assert 0 <= start < end <= extents.arena_bytes
            within_page = start % plan.part_bytes
            assert within_page == 0 or within_page + end - start <= plan.part_bytes
        for (_, end), (start, _) in combinations(spans, 2):
            assert end <= start, "live buffers overlap"


def check_limits(plan, extents, capabilities, has_live_sizes):
    assert plan.part_bytes <= capabilities.max_binding_bytes
    rows = zip(plan.dispatches, extents.groups, extents.constants, strict=True)
    for dispatch, (across, down), constants in rows:
        assert across <= capabilities.max_groups and down <= MAX_GRID_ROWS
        assert len(constants) <= MAX_CONSTANTS
        assert len(dispatch.bindings) <= capabilities.max_bindings
        for buffer in {binding.buffer for binding in dispatch.bindings}:
            parts = sum(binding.buffer == buffer for binding in dispatch.bindings)
            assert (parts - 1) * plan.part_bytes < extents.nbytes[buffer]
            # A live size is rounded up in the extents, and only what it needs is bound.
            assert extents.nbytes[buffer] <= parts * plan.part_bytes or has_live_sizes


def check_shared_memory(plan, capabilities):
    for dispatch in plan.dispatches:
        assert shared_bytes(dispatch.shader) <= capabilities.shared_bytes, "too much shared memory"


def check_every_plan(monkeypatch, capabilities):
    """From now on, check each plan at each shape that a Session evaluates it for."""
    evaluate = Executable.extents

    def checked(executable, values):
        extents = evaluate(executable, values)
        check_plan(executable.plan, extents, capabilities, bool(executable.live))
        check_shared_memory(executable.plan, capabilities)
        return extents

    monkeypatch.setattr(Executable, "extents", checked)
