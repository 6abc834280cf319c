"""The device arrays of one run: those that it is given, and those that it makes."""

from collections.abc import Sequence
from operator import attrgetter
from typing import Any

from ..errors import InputError
from ..memory.array_pool import Slot
from ..memory.arrays import DeviceArray, Lease
from ..memory.caches import Prefix, extend
from ..plan import Array, Extents
from .program import Program

Tensor = Array | DeviceArray
_serial = attrgetter("slot.serial")


class Call:
    """It keeps their memory until the run is over."""

    __slots__ = ("_prefixes", "_program", "inputs", "key", "results")

    def __init__(self, program: Program, extents: Extents, inputs: Sequence[Tensor]) -> None:
        pool, plan = program.device.arrays, program.plan
        self._program, self.inputs = program, list(inputs)
        self.key: tuple[object, ...] = (program, extents)
        """Equal for the calls that the same commands serve."""
        self.results: list[Any] = [None] * len(plan.outputs)
        self._prefixes: list[Prefix] = []
        for position in program.plain_inputs:
            if type(tensor := inputs[position]) is DeviceArray:
                tensor = self.inputs[position] = tensor.compact()
                self.key += (position, tensor.slot.serial)
        if outputs := program.device_outputs:
            slots = pool.take_all([extents.nbytes[index] for _, index in outputs])
            for (position, index), slot in zip(outputs, slots, strict=True):
                shape, dtype = extents.output_shapes[position], plan.buffers[index].dtype
                self.results[position] = DeviceArray(Lease(pool, slot), slot, shape, dtype)
            self.key += tuple([slot.serial for slot in slots])
        if plan.updates:
            for old, new in plan.updates:
                self.results[new] = inputs[old]
            self.key += tuple(map(_serial, map(inputs.__getitem__, program.updated_inputs)))
        for caches, count in zip(plan.caches, extents.appended, strict=True):
            rooms = tuple(map(extents.output_shapes.__getitem__, caches.outputs))
            given = list(map(inputs.__getitem__, caches.inputs))
            self._prefixes.append(prefix := extend(pool, given, rooms, caches.axes, count))
            self.key += (prefix.block.key,)

    def slots(self) -> dict[int, Slot]:
        """By buffer."""
        program, plan = self._program, self._program.plan
        slots = {index: self.results[position].slot for position, index in program.device_outputs}
        for position in (*program.plain_inputs, *program.updated_inputs):
            if isinstance(tensor := self.inputs[position], DeviceArray):
                if tensor.pool is not program.device.arrays:
                    raise InputError("an input is on another device: pass its numpy() instead")
                slots[plan.inputs[position]] = tensor.slot
        slots |= {plan.outputs[new]: slots[plan.inputs[old]] for old, new in plan.updates}
        for caches, prefix in zip(plan.caches, self._prefixes, strict=True):
            for old, new, slot in zip(
                caches.inputs, caches.outputs, prefix.block.lease.slots, strict=True
            ):
                slots[plan.inputs[old]] = slots[plan.outputs[new]] = slot
        return slots

    def add_caches(self) -> None:
        """Put the longer caches among the results. This can be done while the device works."""
        plan = self._program.plan
        for caches, prefix in zip(plan.caches, self._prefixes, strict=True):
            dtypes = [plan.buffers[plan.outputs[position]].dtype for position in caches.outputs]
            for position, array in zip(caches.outputs, prefix.arrays(dtypes), strict=True):
                self.results[position] = array
