"""Tries a device's cooperative matrices on a known product, as advertising them proves nothing."""

import numpy as np

from . import cache
from .capabilities import Capabilities
from .commands import Stream
from .context import Context
from .descriptors import Descriptors
from .errors import DeviceError
from .memory import Allocator, Place
from .pipelines import Pipelines
from .plan import Binding, Dispatch, Plan, Shader
from .vk import NULL, lib

SOURCE = """#version 460
#extension GL_KHR_cooperative_matrix : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_EXT_shader_16bit_storage : require
layout(local_size_x = {threads}) in;

const uint SIDE = {side};
const int ROWS = gl_CooperativeMatrixLayoutRowMajor;
layout(binding = 0) buffer Matrices {{
    float16_t left[SIDE * SIDE];
    float16_t right[SIDE * SIDE];
    float total[SIDE * SIDE];
}};

void main() {{
    coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseA> a;
    coopmat<float16_t, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseB> b;
    coopmat<float, gl_ScopeSubgroup, SIDE, SIDE, gl_MatrixUseAccumulator> c;
    coopMatLoad(a, left, 0, SIDE, ROWS);
    coopMatLoad(b, right, 0, SIDE, ROWS);
    coopMatLoad(c, total, 0, SIDE, ROWS);
    c = coopMatMulAdd(a, b, c);
    coopMatStore(c, total, 0, SIDE, ROWS);
}}
"""


def matrices_work(
    context: Context, allocator: Allocator, capabilities: Capabilities, identity: str
) -> bool:
    """A pass is remembered for the device and its driver."""
    assert capabilities.matrix
    side, threads = capabilities.matrix.rows, capabilities.subgroup_size
    shader = Shader(SOURCE.format(side=side, threads=threads), 1, threads)
    key = f"{identity}\n{shader.source}"
    if cache.read("checks", key):
        return True

    # Integers make the result exact, and these sums would not fit in half precision.
    left, right, start = (np.arange(3 * side * side) * 37 % 251).reshape(3, side, side)
    contents = left.astype("f2").tobytes() + right.astype("f2").tobytes()
    try:
        result = _run(context, allocator, identity, shader, contents + start.astype("f4").tobytes())
    except DeviceError:
        context.ensure_ready()  # Only a device that is still alive can go on without them.
        return False
    if result != contents + (left @ right + start).astype("f4").tobytes():
        return False
    cache.write("checks", key, b"passed")
    return True


def _run(
    context: Context, allocator: Allocator, identity: str, shader: Shader, contents: bytes
) -> bytes:
    """Run one workgroup over one buffer, and return what it leaves there."""
    nbytes = len(contents)
    block = allocator.allocate(nbytes, Place.HOST)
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
