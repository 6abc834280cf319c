"""Plans models for the first device and asks its compiler about each shader. Prints JSON.

It builds pipelines and opens no `Device`, so the self-check has no part in it.
"""

import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from benchmarks.drivers.mesa import GPUS
from benchmarks.measuring import Feed
from models import decoders, zoo_graphs
from onnx2gpu.codegen.source import Code
from onnx2gpu.conversion import load_model
from onnx2gpu.execution.arguments import declared_habits
from onnx2gpu.execution.assembly import assemble
from onnx2gpu.execution.bodies import Bodies
from onnx2gpu.execution.repairs import Repairs
from onnx2gpu.execution.splitting import trace_segment
from onnx2gpu.model import Model
from onnx2gpu.planner.options import Options
from onnx2gpu.planner.spec import KernelSpec
from onnx2gpu_runtime import cache
from onnx2gpu_runtime.devices import discovery
from onnx2gpu_runtime.plan import Shader
from onnx2gpu_runtime.vulkan import adapter, vk
from onnx2gpu_runtime.vulkan.context import Context
from onnx2gpu_runtime.vulkan.pipelines import Pipelines

LLAMAS = {"llama-int4": ("int4", "genai"), "llama-fp16": ("fp16", "optimum")}
"""The weights and spelling of decoders that have two layers of the one of 135M parameters."""
_NEW_TOKENS, _PAST_TOKENS = (1, 512), 100
_CAPTURE_STATISTICS = 0x40


class Inquirer:
    """Builds pipelines as the runtime does, but with their statistics."""

    def __init__(self, found: adapter.Adapter, identity: str) -> None:
        optional = found._optional() | {"VK_KHR_pipeline_executable_properties": True}
        feature = {"PipelineExecutablePropertiesFeaturesKHR": ("pipelineExecutableInfo",)}
        found.features.add("pipelineExecutableInfo")
        found._optional = lambda: optional
        with patch.dict(adapter._FEATURES, feature):
            self._context = Context(found)
        self._identity, self._pipelines = identity, Pipelines(self._context, identity)

    def statistics(self, shader: Shader) -> dict[str, int]:
        key = f"{self._identity} {shader}"
        if not (known := cache.read("statistics", key)):
            cache.write("statistics", key, known := json.dumps(self._ask(shader)).encode())
        return json.loads(known)

    def _ask(self, shader: Shader) -> dict[str, int]:
        struct, device = vk.struct, self._context.raw

        def capturing(name: str, **fields: Any) -> Any:
            if name == "VkComputePipelineCreateInfo":
                fields["flags"] |= _CAPTURE_STATISTICS
            return struct(name, **fields)

        # A pipeline from the disk may have lost them.
        with patch.object(vk, "struct", capturing), patch.object(cache, "read", lambda *_: None):
            (pipeline,) = self._pipelines.get([shader])
        name = "vkGetPipelineExecutableStatisticsKHR"
        function = vk.ffi.cast(f"PFN_{name}", vk.lib.vkGetDeviceProcAddr(device, name.encode()))
        info = struct("VkPipelineExecutableInfoKHR", pipeline=pipeline.handle.raw)
        rows = vk.listing(function, device, info, item="VkPipelineExecutableStatisticKHR")
        return {vk.text(row.name): row.value.u64 for row in rows if row.format in (1, 2)}


def calls(name: str) -> Iterator[tuple[Model, Feed]]:
    if name not in LLAMAS:
        proto = zoo_graphs.load(name, seed=None)
        yield load_model(proto), zoo_graphs.feed(proto)
        return
    shape = decoders.SIZES["135m"]._replace(layers=2, vocabulary=4096)
    with tempfile.TemporaryDirectory() as folder:
        model = load_model(decoders.write(Path(folder, "model.onnx"), shape, *LLAMAS[name]))
        for new in _NEW_TOKENS:
            yield model, {x.name: np.ones(_shape(x, new), x.dtype) for x in model.inputs}


def _shape(port: Any, new: int) -> tuple[int, ...]:
    if "past" in port.name:
        return 1, port.shape[1], _PAST_TOKENS, port.shape[3]
    return 1, new + _PAST_TOKENS * ("mask" in port.name)


def dispatches(model: Model, feed: Feed, options: Options) -> Iterator[tuple[KernelSpec, Code]]:
    bodies, habits, body = Bodies(model), declared_habits(model), model.body
    options = Repairs(model, replace(options, is_decoder=habits.is_decoder)).options
    trace = trace_segment(
        body, 0, bodies.last_uses(body), feed, bodies.constant, habits, frozenset()
    )
    trace.arguments.seal(True, is_first=True)
    for stage in assemble(trace, frozenset(body.outputs[:1]), options)[1].stages:
        yield from ((spec, code) for spec, code in stage if spec)


def main(gpu: str, precision: str, *names: str) -> None:
    info, found = discovery.adapters()[0]
    capabilities, layout = info.capabilities, GPUS[gpu].layout
    if capabilities.matrix and layout:
        matrix = replace(capabilities.matrix, layouts=(layout, layout))
        capabilities = replace(capabilities, matrix=matrix)
    inquirer, shaders = Inquirer(found, f"{info.name} {info.driver}"), {}
    options, driver = Options(capabilities, precision == "fp16"), GPUS[gpu].driver
    for name in names:
        for model, feed in calls(name):
            for spec, code in dispatches(model, feed, options):
                statistics = inquirer.statistics(code.shader)
                shaders[code.shader] = {
                    "model": name,
                    "kernel": code.template,
                    "engine": spec.engine and spec.engine.name,
                    "tile": spec.choice and repr(spec.tile),
                    "subgroup": code.shader.subgroup_size,
                    "registers": statistics[driver.registers],
                    "spills": statistics[driver.spills],
                    "statistics": statistics,
                }
    print(json.dumps({"name": info.name, "driver": info.driver, "shaders": [*shaders.values()]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
