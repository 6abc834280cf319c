"""Tries a device's cooperative matrices on a known product, as advertising them proves nothing."""

import logging
from dataclasses import replace

import numpy as np

from .. import cache
from ..capabilities import Capabilities, FragmentLayout, MatrixUnit
from ..errors import DeviceError
from ..memory.allocator import Allocator, MemoryUsage
from ..plan import Binding, Dispatch, Plan, Shader
from ..vulkan.commands import Stream
from ..vulkan.context import Context
from ..vulkan.descriptors import Descriptors
from ..vulkan.pipelines import Pipelines
from ..vulkan.vk import NULL, lib
from .fragments import layout_probe, narrowed, read_layouts

SOURCE = """#version 460
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension {extension} : require
layout(local_size_x = {threads}) in;

const uint SIDE = {side};
const uint ROW_VECTORS = SIDE / 8;
const int ROWS = gl_CooperativeMatrixLayoutRowMajor;
layout(binding = 0) buffer Matrices {{
    uvec4 left[SIDE * ROW_VECTORS];
    uvec4 right[SIDE * ROW_VECTORS];
    float total[SIDE * SIDE];
}};

void main() {{
    coopmat<{operand}_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA> a;
    coopmat<{operand}_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB> b;
    coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator> c;
    coopMatLoad(a, left, 0, ROW_VECTORS, ROWS);
    coopMatLoad(b, right, 0, ROW_VECTORS, ROWS);
    coopMatLoad(c, total, 0, SIDE, ROWS);
    c = coopMatMulAdd(a, b, c);
    coopMatStore(c, total, 0, SIDE, ROWS);
}}
"""
_EXTENSIONS = {
    "float16": "GL_EXT_shader_explicit_arithmetic_types_float16",
    "bfloat16": "GL_EXT_bfloat16",
}
_log = logging.getLogger("onnx2gpu")


def proven_matrices(
    context: Context, allocator: Allocator, capabilities: Capabilities, identity: str
) -> MatrixUnit | None:
    """As much of the advertised unit as works. A pass is remembered for the device and driver."""
    unit, threads = capabilities.matrix, capabilities.subgroup_size
    if unit is None or threads is None:
        return None

    def layouts(operand: str) -> tuple[FragmentLayout, ...] | None:
        """None unless matrices of this type work."""
        names = {"extension": _EXTENSIONS[operand], "operand": operand}
        before, after = _known_product(unit.rows, operand)
        probe, blank = layout_probe(unit.rows, threads, **names)
        key = f"{identity}\n{probe.source}"
        if held := cache.read("checks", key):
            return read_layouts(held, unit.rows, threads)
        product = Shader(SOURCE.format(side=unit.rows, threads=threads, **names), 1, threads)
        try:
            if _run(context, allocator, identity, product, before) == after:
                held = _run(context, allocator, identity, probe, blank)
        except DeviceError:
            context.ensure_ready()  # Only a device that is still alive can go on without them.
        if held and (found := read_layouts(held, unit.rows, threads)):
            cache.write("checks", key, held)
            return found
        name = context.adapter.name
        _log.warning("The %s matrices of %s failed a check, and stay unused.", operand, name)
        return None

    if not (found := layouts("float16")):
        return None
    return replace(unit, layouts=found, bfloat16=unit.bfloat16 and layouts("bfloat16") == found)


def _known_product(side: int, operand: str) -> tuple[bytes, bytes]:
    """The shader's buffer before and after it."""
    # Integers below 256 are exact in both types, and these sums would fit in neither.
    left, right, start = (np.arange(3 * side * side) * 37 % 251).reshape(3, side, side).astype("f4")
    operands = narrowed(np.stack([left, right]), operand).tobytes()
    return operands + start.tobytes(), operands + (left @ right + start).tobytes()


def _run(
    context: Context, allocator: Allocator, identity: str, shader: Shader, contents: bytes
) -> bytes:
    """Run one workgroup over one buffer, and return what it leaves there."""
    nbytes = len(contents)
    block = allocator.allocate(nbytes, MemoryUsage.HOST)
    data = block.view(0, nbytes)
    data[:] = np.frombuffer(contents, np.uint8)
    (pipeline,) = Pipelines(context, identity).get([shader])
    dispatch = Dispatch(shader, (Binding(0, reads=True, writes=True),), False, "check", ())
    descriptors = Descriptors(context, Plan((), (dispatch,), (), (), nbytes), [pipeline])
    spans = np.array([[block.address, 0]], np.uint64).view(np.int64)
    _pool, sets = descriptors.create(spans, np.array([nbytes]))
    with Stream(context).once() as commands:
        point, layout = lib.VK_PIPELINE_BIND_POINT_COMPUTE, pipeline.layout.pipeline.raw
        lib.vkCmdBindPipeline(commands.raw, point, pipeline.handle.raw)
        lib.vkCmdBindDescriptorSets(commands.raw, point, layout, 0, 1, sets, 0, NULL)
        lib.vkCmdDispatch(commands.raw, 1, 1, 1)
    return data.tobytes()
