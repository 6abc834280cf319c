"""Gives lavapipe the bfloat16 matrices on which NVIDIA's GPUs and RDNA4 multiply float32.

Matrices of float16 carry the bits, so that loads and layouts stay the driver's own. Only the
product is replaced.
"""

from dataclasses import replace

from onnx2gpu.planner.mma import flash, fragments
from onnx2gpu_runtime.vulkan import compiler

_EXTENSION = "#extension GL_EXT_bfloat16 : require"
_TYPES = """
#extension GL_EXT_shader_explicit_arithmetic_types_float16 : require
#extension GL_KHR_shader_subgroup_shuffle : require
#define bfloat16_t float16_t
#define uintBitsToBFloat16EXT uint16BitsToFloat16
"""
_FIRST_USE = "void multiply_add(SliceA a"
_PRODUCT = """
float widened(float16_t bits) { return uintBitsToFloat(uint(float16BitsToUint16(bits)) << 16); }

// On lavapipe, thread k holds column k of A, row k of B and column k of the sums.
FRAGMENT_SUM bfloat16_product(FRAGMENT_A a, FRAGMENT_B b, FRAGMENT_SUM sum) {
    [[dont_unroll]] for (int k = 0; k < FRAGMENT_DEPTH; k++) {
        float of_b = 0.0;
        [[unroll]] for (int column = 0; column < FRAGMENT.y; column++) {
            float value = subgroupShuffle(widened(b[column]), k);
            of_b = column == gl_SubgroupInvocationID ? value : of_b;
        }
        [[unroll]] for (int row = 0; row < FRAGMENT.x; row++) {
            sum[row] += subgroupShuffle(widened(a[row]), k) * of_b;
        }
    }
    return sum;
}
#define coopMatMulAdd bfloat16_product
"""


def in_limbs(monkeypatch, capabilities):
    """Send float32 products of any size to matrices. Gives the capabilities to plan with."""
    for module in flash, fragments:
        monkeypatch.setattr(module, "MIN_PRODUCTS_IN_LIMBS", 0)
    matrix = capabilities.matrix
    if not (capabilities.software and matrix and matrix.layouts) or matrix.bfloat16:
        return capabilities
    to_spirv = compiler.to_spirv

    def emulated(source, version, unrolled=False):
        if _EXTENSION in source:
            source = source.replace(_EXTENSION, _TYPES).replace(_FIRST_USE, _PRODUCT + _FIRST_USE)
        return to_spirv(source, version, unrolled)

    monkeypatch.setattr(compiler, "to_spirv", emulated)
    return replace(capabilities, matrix=replace(matrix, bfloat16=True))
