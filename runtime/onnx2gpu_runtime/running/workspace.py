"""Runs programs: a repeated call is one copy in, one submission and at most one copy out.

Each further slice of a batch adds a copy and a submission.
"""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np

from .. import threads
from ..devices.device import Device
from ..errors import Error, InputError
from ..memory.arrays import DeviceArray, join
from ..plan import Array, Extents, Reported
from ..threads import LARGE_BYTES
from ..vulkan.commands import Commands, Stream
from . import lending, profiler
from .areas import Areas, Arrangement
from .call import Call, Tensor
from .launch import Launch
from .lending import Lender, Loan
from .program import Program

MAX_RECORDINGS = 128


class _Recording(NamedTuple):
    launch: Launch
    submissions: list[Commands]


class Workspace:
    """The memory and recorded commands that the programs of a Session share.

    It serves one call at a time. Calls on different workspaces overlap.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._context = device.context
        self._stream: Stream | None = Stream(device.context)
        self._lock = device.context.user_lock()
        self._areas = Areas(device)
        self._lender = Lender(device)
        self._recordings = OrderedDict[tuple[object, ...], _Recording]()
        self._status_unknown = False
        self.recorded = 0
        """How often `run` has had to record its commands."""

    def run(
        self,
        program: Program,
        extents: Extents,
        inputs: Sequence[Tensor],
        into: Sequence[Array | None] | None = None,
    ) -> list[Tensor]:
        """Compute the outputs, as new arrays except where `into` gives one to fill.

        Raises `Reported` if a dispatch set its status.
        """
        context = self._context
        if context.failure:  # Before the lock, which a fork may have left held.
            context.ensure_ready()
        with self._lock:
            stream = self._stream
            if stream is None or self._status_unknown or context.unsettled or context.failure:
                stream = self._recover()

            call = Call(program, extents, inputs)
            key = call.key
            loans: dict[int, Loan] = {}
            for position, index in program.host_outputs:
                nbytes = extents.nbytes[index]
                if nbytes >= lending.SMALLEST_BYTES and (into is None or into[position] is None):
                    shape = extents.output_shapes[position]
                    if loan := self._lender.lend(program, index, nbytes, shape):
                        loans[position] = loan
                        key += (("lent", loan.serial),)
            recording = self._recordings.get(key)
            if recording is None:
                recording = self._record(stream, key, program, extents, call, loans)
            else:
                self._recordings.move_to_end(key)
            launch, submissions = recording

            _write_inputs(launch, program.whole_inputs, inputs)
            self._status_unknown = True
            if program.plan.slices:
                submissions = self._overlap(stream, recording, program, inputs)
            meanwhile = call.add_caches if program.plan.caches else None
            for commands in submissions:
                stream.run(commands, meanwhile)
                meanwhile = None
            if not launch.all_clear.startswith(launch.status):
                raise Reported(launch.reports())
            self._status_unknown = False

            results = call.results
            for position, _ in program.host_outputs:
                view = launch.outputs[position]
                assert view is not None
                if position in loans:
                    results[position] = loans[position].array
                elif into is None and view.nbytes < LARGE_BYTES:
                    results[position] = view.copy()
                else:
                    results[position] = _copy_out(view, None if into is None else into[position])
            return results

    def profile(
        self, program: Program, extents: Extents, inputs: Sequence[Tensor], repeats: int
    ) -> list[float]:
        """The median seconds that each dispatch takes alone, with the barrier that follows it."""
        if repeats < 1:
            raise InputError(f"profiling needs at least one repeat, not {repeats}")
        self._context.ensure_ready()
        with self._lock:
            stream, inputs = self._recover(), list(inputs)
            for position in program.updated_inputs:  # Dispatches run alone may write anything.
                cache = inputs[position]
                inputs[position] = join(self._device.arrays, [cache], cache.shape)
            call = Call(program, extents, inputs)
            launch = self._bind(stream, program, extents, call)
            _write_inputs(launch, program.plain_inputs, inputs)
            self._status_unknown = True
            count = len(program.plan.dispatches)
            return profiler.time_dispatches(self._context, stream, launch, count, repeats)

    def close(self) -> None:
        """Free everything, once a call that is under way has finished."""
        # After a fork, the lock may never be released.
        with nullcontext() if self._context.failure else self._lock:
            self._stream = None
            self._recordings = OrderedDict()
            self._areas = Areas(self._device)
            self._lender = Lender(self._device)

    def _overlap(
        self, stream: Stream, recording: _Recording, program: Program, inputs: Sequence[Any]
    ) -> list[Commands]:
        """Write the slices, and submit what each allows. Return what needed the last."""
        launch, submissions = recording
        pairs = [(launch.input(i, inputs[i].shape), inputs[i]) for i in program.plan.slices]
        needs = launch.schedule.slices

        def submit(written: int) -> None:
            for commands, needed in zip(submissions, needs, strict=True):
                if needed == written < needs[-1]:
                    stream.submit(commands)

        try:
            threads.copy_in_turn(pairs, submit)
        except BaseException:
            self._context.unsettled = True
            raise
        return submissions[needs.index(needs[-1]) :]

    def _recover(self) -> Stream:
        """Check that a call can be made, and tidy up after one that reported or was cut short."""
        if self._stream is None:
            raise Error("the workspace is closed")
        self._context.ensure_ready()
        self._areas.reset()
        self._status_unknown = False
        return self._stream

    def _record(
        self,
        stream: Stream,
        key: tuple[object, ...],
        program: Program,
        extents: Extents,
        call: Call,
        loans: dict[int, Loan],
    ) -> _Recording:
        self._forget(stream, keep=MAX_RECORDINGS - 1)
        launch = self._bind(stream, program, extents, call)
        lent = {program.plan.outputs[position]: loan.region for position, loan in loans.items()}
        recording = self._recordings[key] = _Recording(launch, launch.record(stream, lent))
        self.recorded += 1
        return recording

    def _bind(
        self,
        stream: Stream,
        program: Program,
        extents: Extents,
        call: Call,
    ) -> Launch:
        if program.device is not self._device:
            raise InputError("the program was built for another device")
        slots = call.slots()
        host_inputs = [index for index in program.plan.inputs if index not in slots]
        arrangement = Arrangement(program, extents, host_inputs)
        for index, slot in slots.items():  # The extents of what changes at every call have room.
            arrangement.nbytes[index] = min(extents.nbytes[index], slot.nbytes)
        regions = {index: slot.region for index, slot in slots.items()}
        if self._areas.outgrown_by(arrangement):
            self._forget(stream, keep=0)
        self._areas.make_room(arrangement)
        return Launch(program, extents, arrangement, self._areas.blocks, regions)

    def _forget(self, stream: Stream, keep: int) -> None:
        while len(self._recordings) > keep:
            for commands in self._recordings.popitem(last=False)[1].submissions:
                stream.recycle(commands)


def _write_inputs(launch: Launch, positions: Sequence[int], inputs: Sequence[Tensor]) -> None:
    for position in positions:
        if isinstance(tensor := inputs[position], DeviceArray):
            continue
        view = launch.input(position, tensor.shape)
        if view.nbytes < LARGE_BYTES:
            view[...] = tensor
        else:
            threads.copy(view, tensor)


def _copy_out(view: Array, target: Array | None) -> Array:
    if target is None:
        target = np.empty(view.shape, view.dtype)
    elif (target.shape, target.dtype) != (view.shape, view.dtype) or not target.flags.writeable:
        raise InputError(f"an output needs a writable {view.dtype} array of shape {view.shape}")
    threads.copy(target, view)
    return target
