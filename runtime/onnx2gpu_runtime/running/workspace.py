"""Runs programs: a repeated call is one copy in, one submission and at most one copy out."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np

from .. import threads
from ..devices.device import Device
from ..errors import Error, InputError
from ..memory.arrays import DeviceArray
from ..plan import Array, Extents, Reported, Role
from ..threads import LARGE_BYTES
from ..vulkan.commands import Commands, Stream
from . import lending, profiler
from .areas import Areas, Arrangement
from .launch import Launch
from .lending import Lender, Loan
from .program import Program

MAX_RECORDINGS = 128

Tensor = Array | DeviceArray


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

            key: tuple[object, ...] = (program, extents)
            for position, tensor in enumerate(inputs):
                if type(tensor) is DeviceArray:
                    key += (position, tensor.slot.serial)
            arrays = self._new_arrays(program, extents) if program.device_outputs else {}
            for array in arrays.values():
                key += (array.slot.serial,)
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
                recording = self._record(stream, key, program, extents, inputs, arrays, loans)
            else:
                self._recordings.move_to_end(key)
            launch, submissions = recording

            _write_inputs(launch, inputs)
            self._status_unknown = True
            for commands in submissions:
                stream.run(commands)
            if not launch.all_clear.startswith(launch.status):
                raise Reported(launch.reports())
            self._status_unknown = False

            results: list[Tensor] = []
            for position, view in enumerate(launch.outputs):
                if view is None:
                    results.append(arrays[program.plan.outputs[position]])
                elif position in loans:
                    results.append(loans[position].array)
                elif into is None and view.nbytes < LARGE_BYTES:
                    results.append(view.copy())
                else:
                    results.append(_copy_out(view, None if into is None else into[position]))
            return results

    def profile(
        self, program: Program, extents: Extents, inputs: Sequence[Tensor], repeats: int
    ) -> list[float]:
        """The median seconds that each dispatch takes alone, with the barrier that follows it."""
        if repeats < 1:
            raise InputError(f"profiling needs at least one repeat, not {repeats}")
        self._context.ensure_ready()
        with self._lock:
            stream = self._recover()
            arrays = self._new_arrays(program, extents)
            launch = self._bind(stream, program, extents, inputs, arrays)
            _write_inputs(launch, inputs)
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

    def _recover(self) -> Stream:
        """Check that a call can be made, and tidy up after one that reported or was cut short."""
        if self._stream is None:
            raise Error("the workspace is closed")
        self._context.ensure_ready()
        self._areas.clear_status()
        self._status_unknown = False
        return self._stream

    def _new_arrays(self, program: Program, extents: Extents) -> dict[int, DeviceArray]:
        """The outputs that stay on the device, by buffer."""
        pool, plan = self._device.arrays, program.plan
        return {
            index: DeviceArray(
                pool, pool.take(extents.nbytes[index]), shape, plan.buffers[index].dtype
            )
            for index, shape in zip(plan.outputs, extents.output_shapes, strict=True)
            if plan.buffers[index].role is Role.DEVICE_OUTPUT
        }

    def _record(
        self,
        stream: Stream,
        key: tuple[object, ...],
        program: Program,
        extents: Extents,
        inputs: Sequence[Tensor],
        outputs: dict[int, DeviceArray],
        loans: dict[int, Loan],
    ) -> _Recording:
        self._forget(stream, keep=MAX_RECORDINGS - 1)
        launch = self._bind(stream, program, extents, inputs, outputs)
        lent = {program.plan.outputs[position]: loan.region for position, loan in loans.items()}
        recording = self._recordings[key] = _Recording(launch, launch.record(stream, lent))
        self.recorded += 1
        return recording

    def _bind(
        self,
        stream: Stream,
        program: Program,
        extents: Extents,
        inputs: Sequence[Tensor],
        outputs: dict[int, DeviceArray],
    ) -> Launch:
        if program.device is not self._device:
            raise InputError("the program was built for another device")
        regions = {index: array.slot.region for index, array in outputs.items()}
        host_inputs = []
        for index, tensor in zip(program.plan.inputs, inputs, strict=True):
            if not isinstance(tensor, DeviceArray):
                host_inputs.append(index)
            elif tensor.pool is not self._device.arrays:
                raise InputError("an input is on another device: pass its numpy() instead")
            elif tensor.slot.nbytes < extents.nbytes[index]:
                raise InputError(f"an array of shape {tensor.shape} is smaller than planned")
            else:
                regions[index] = tensor.slot.region

        arrangement = Arrangement(program, extents, host_inputs)
        if self._areas.outgrown_by(arrangement):
            self._forget(stream, keep=0)
        self._areas.make_room(arrangement)
        return Launch(program, extents, arrangement, self._areas.blocks, regions)

    def _forget(self, stream: Stream, keep: int) -> None:
        while len(self._recordings) > keep:
            for commands in self._recordings.popitem(last=False)[1].submissions:
                stream.recycle(commands)


def _write_inputs(launch: Launch, inputs: Sequence[Tensor]) -> None:
    for position, tensor in enumerate(inputs):
        if isinstance(tensor, DeviceArray):
            continue
        view = launch.inputs[position]
        if view is None or view.shape != tensor.shape:
            view = launch.shape_input(position, tensor.shape)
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
