"""Tries a device on known answers when it is first used, as advertising a feature proves nothing.

Passes are remembered on disk for the device, its driver and the shader compiler. Failures are tried
again by each process, since their cause may be temporary.
"""

import logging
from dataclasses import replace
from itertools import chain

import numpy as np

from .. import cache, threads
from ..capabilities import Capabilities, MatrixUnit
from ..errors import DeviceError, Error
from ..memory.allocator import Allocator, MemoryUsage
from ..plan import Binding, Dispatch, Plan
from ..vulkan import compiler
from ..vulkan.commands import Stream
from ..vulkan.context import Context
from ..vulkan.descriptors import Descriptors
from ..vulkan.pipelines import Pipelines
from ..vulkan.vk import NULL, lib
from . import features
from .fragments import read_layouts
from .matrix_probes import integer_probe, layout_probe, product_probe
from .probes import Probe, basic_probe, exponentials_probe, feature_probes

_log = logging.getLogger("onnx2gpu")

_LAYOUTS = "direct loads into matrices"

Outcome = bytes | Error
"""What a probe left in its buffer if that is right, or else what went wrong."""


class SelfCheck:
    def __init__(self, context: Context, allocator: Allocator, identity: str) -> None:
        self._context, self._allocator, self._identity = context, allocator, identity

    def proven(self, advertised: Capabilities) -> Capabilities:
        """As much as works. Raises `DeviceError` if the device cannot run any kernel."""
        probes = {"basics": [basic_probe()]}
        probes |= {name: [probe] for name, probe in feature_probes(advertised).items()}
        unit, size = advertised.matrix, advertised.subgroup_size
        if unit and size:
            probes["matrices"] = [product_probe(unit, size, "float16")]
            if unit.is_square:
                probes[_LAYOUTS] = [layout_probe(unit, size, "float16")]
            if unit.bfloat16:
                kinds = layout_probe, product_probe
                probes["bfloat16"] = [kind(unit, size, "bfloat16") for kind in kinds]
            if unit.int8:
                probes["int8"] = [integer_probe(MatrixUnit(*unit.int8), size)]

        exponentials = exponentials_probe()
        outcomes = self._outcomes([exponentials, *chain(*probes.values())])
        failures = {
            name: outcome
            for name, group in probes.items()
            for probe in group
            if isinstance(outcome := outcomes[probe], Error)
        }

        device = self._context.adapter.name
        if error := failures.get("basics"):
            raise DeviceError(f"{device} cannot be used, as it fails a basic check: {error}")
        for name, error in failures.items():
            _log.warning("%s failed the check of %s, which stays unused: %s", device, name, error)
        proven = features.without(advertised, *failures)
        # Vulkan does not promise this, so lacking it is no fault.
        proven = replace(proven, exp_is_total=isinstance(outcomes[exponentials], bytes))
        if not (proven.matrix and size):
            return proven

        side = proven.matrix.rows
        layouts = {
            name: read_layouts(held, side, size)
            for name in (_LAYOUTS, "bfloat16")
            if name in probes and isinstance(held := outcomes[probes[name][0]], bytes)
        }
        if _LAYOUTS not in layouts:
            return replace(proven, matrix=proven.matrix.without_layouts())
        # Kernels fill fragments of both types in one way.
        bfloat16 = proven.matrix.bfloat16 and layouts["bfloat16"] == layouts[_LAYOUTS]
        return replace(
            proven, matrix=replace(proven.matrix, layouts=layouts[_LAYOUTS], bfloat16=bfloat16)
        )

    def _outcomes(self, probes: list[Probe]) -> dict[Probe, Outcome]:
        outcomes: dict[Probe, Outcome] = {}
        for probe in probes:
            if (held := cache.read("checks", self._key(probe))) and probe.is_right(held):
                outcomes[probe] = held
        new = [probe for probe in probes if probe not in outcomes]
        outcomes.update(zip(new, threads.in_parallel(self._try, new, threads.CORES), strict=True))
        if failure := self._context.failure:
            raise DeviceError(
                f"{self._context.adapter.name} failed its first check ({failure}). "
                f"ONNX2GPU_DISABLE may help, with some of {','.join(features.NAMES)}"
            )
        return outcomes

    def _key(self, probe: Probe) -> str:
        return f"{self._identity} {compiler.identity()}\n{probe.shader.source}"

    def _try(self, probe: Probe) -> Outcome:
        try:
            held = self._run(probe)
        except compiler.CompileError:
            return Error("the shader compiler lacks it, and a newer slangpy may not")
        except DeviceError as error:
            return error
        if not probe.is_right(held):
            return Error("its results are wrong")
        cache.write("checks", self._key(probe), held)
        return held

    def _run(self, probe: Probe) -> bytes:
        context, nbytes = self._context, len(probe.contents)
        (pipeline,) = Pipelines(context, self._identity).get([probe.shader])
        block = self._allocator.allocate(nbytes, MemoryUsage.HOST)
        data = block.view(0, nbytes)
        data[:] = np.frombuffer(probe.contents, np.uint8)
        dispatch = Dispatch(
            probe.shader, (Binding(0, reads=True, writes=True),), False, "check", ()
        )
        descriptors = Descriptors(context, Plan((), (dispatch,), (), (), nbytes), [pipeline])
        spans = np.array([[block.address, 0]], np.uint64).view(np.int64)
        _pool, sets = descriptors.create(spans, np.array([nbytes]), {})
        with Stream(context).once() as commands:
            point, layout = lib.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.layout.pipeline.raw
            lib.vkCmdBindPipeline(commands.raw, point, pipeline.handle.raw)
            lib.vkCmdBindDescriptorSets(commands.raw, point, layout, 0, 1, sets, 0, NULL)
            lib.vkCmdDispatch(commands.raw, probe.groups, 1, 1)
        return data.tobytes()
