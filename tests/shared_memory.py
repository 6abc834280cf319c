"""How much shared memory a shader declares. Lavapipe runs it even if the device has less."""

from functools import cache

import numpy as np

from onnx2gpu_runtime.vulkan import compiler

_HEADER_WORDS = 5
_BOOL, _INT, _FLOAT, _VECTOR, _ARRAY, _STRUCT, _POINTER = 20, 21, 22, 23, 28, 30, 32
_CONSTANT, _VARIABLE, _FUNCTION = 43, 59, 54
_WORKGROUP = 4


def declarations(spirv):
    """The opcode and the operands of each instruction before the first function."""
    words, start = np.frombuffer(spirv, np.uint32).tolist(), _HEADER_WORDS
    while (opcode := words[start] & 0xFFFF) != _FUNCTION:
        end = start + (words[start] >> 16)
        yield opcode, words[start + 1 : end]
        start = end


@cache
def shared_bytes(shader):
    sizes, constants, total = {}, {}, 0
    for opcode, operands in declarations(compiler.to_spirv(shader.source, (1, 6), False)):
        first, *rest = operands
        if opcode == _CONSTANT:
            constants[rest[0]] = rest[1]
        elif opcode in (_BOOL, _INT, _FLOAT):
            sizes[first] = rest[0] // 8 if rest else 4
        elif opcode == _VECTOR:
            sizes[first] = sizes[rest[0]] * (rest[1] + rest[1] % 2)  # Three take the room of four.
        elif opcode == _ARRAY and rest[0] in sizes:
            sizes[first] = sizes[rest[0]] * constants[rest[1]]
        elif opcode == _STRUCT and sizes.keys() >= set(rest):
            sizes[first] = sum(sizes[member] for member in rest)
        elif opcode == _POINTER and rest[0] == _WORKGROUP:
            sizes[first] = sizes[rest[1]]
        elif opcode == _VARIABLE and rest[1] == _WORKGROUP:
            total += sizes[first]
    return total
