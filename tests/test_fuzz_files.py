"""Mutated files either open or get a one-line error. ONNX2GPU_FUZZ sets how many of each kind."""

import os
import random
import re
import zlib

import numpy as np
import pytest
from onnx import ModelProto
from onnx.helper import make_node

from onnx2gpu.conversion import load_model
from onnx2gpu.importer import registry
from onnx2gpu.model.binfile import model_bytes, read_model
from onnx2gpu_runtime.errors import Error
from tests import protos
from tests.test_modelfile import VERSION_1

COUNT = int(os.environ.get("ONNX2GPU_FUZZ", "500"))
NUMBERS = [-(2**31), -1, 0, 1, 2, 3, 5, 6, 7, 8, 22, 2**31 - 1]
JSON_TOKEN = re.compile(rb'"[^"]*"|-?\d+|\[[^][]*\]')


def old_model():
    nodes = [
        make_node("Conv", ["x", "w"], ["a"], strides=[1]),
        make_node("Add", ["a", "b"], ["c"], broadcast=1, axis=1),
        make_node("Relu", ["c"], ["y"]),
    ]
    constants = {"w": np.ones((2, 2, 1), np.float32), "b": np.ones(2, np.float32)}
    ports = [[protos.value(name, shape=(1, 2, 4))] for name in "xy"]
    return protos.model(nodes, *ports, constants, opset=6)


ORIGINALS = [item.SerializeToString() for item in (protos.varied_model(), old_model())]


def mutated_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Most of a file is weights, so favour its ends.
        position = int(rng.betavariate(0.3, 0.3) * (len(data) - 1))
        removed, added = rng.choice([(1, 1)] * 8 + [(0, 1), (4, 0)])
        data[position : position + removed] = rng.randbytes(added)
    return bytes(data)


def fields(message):
    for field, content in message.ListFields():
        yield message, field, content
        if field.message_type:
            for item in [content] if hasattr(content, "ListFields") else content:
                yield from fields(item)


def onnx_bytes(rng):
    return mutated_bytes(rng.choice(ORIGINALS), rng)


def onnx_fields(rng):
    proto = ModelProto.FromString(rng.choice(ORIGINALS))
    for _ in range(rng.randint(1, 3)):
        found = list(fields(proto))
        words = [content for _, _, content in found if isinstance(content, str)]
        message, field, content = rng.choice(found)
        if rng.random() < 0.2:
            message.ClearField(field.name)
        elif isinstance(content, str):
            setattr(message, field.name, rng.choice(words))
        elif isinstance(content, int):
            choices = list(field.enum_type.values_by_number) if field.enum_type else NUMBERS
            setattr(message, field.name, rng.choice(choices))
        elif hasattr(content, "append"):
            index = rng.randrange(len(content))
            if field.message_type:
                content.append(content[index])
            elif isinstance(content[index], str):
                content[index] = rng.choice(["", *words])
            elif isinstance(content[index], int):
                content[index] = rng.choice(NUMBERS)
            if rng.random() < 0.3:
                del content[rng.randrange(len(content))]
    return proto.SerializeToString()


def with_checksum(content):
    """A right checksum takes a mutation on to the checks behind it."""
    return content + zlib.crc32(content).to_bytes(4, "little")


def bin_bytes(rng):
    return with_checksum(mutated_bytes(VERSION_1.read_bytes()[:-4], rng))


def bin_tokens(rng):
    content = VERSION_1.read_bytes()[:-4]
    tokens = list(JSON_TOKEN.finditer(content))
    start, end = rng.choice(tokens).span()
    others = [b"null", b"{}", b"[]", b"-1", b"1e999", b"true", b'""', b"0", rng.choice(tokens)[0]]
    other = rng.choice([item for item in others if len(item) <= end - start])
    return with_checksum(content[:start] + other.ljust(end - start) + content[end:])


@pytest.mark.parametrize("mutant", [onnx_bytes, onnx_fields, bin_bytes, bin_tokens])
def test_mutants(mutant, monkeypatch):
    monkeypatch.setattr(registry, "lookup", protos.basic_lookup)
    opened = 0
    for seed in range(COUNT):
        try:
            model = load_model(mutant(random.Random(seed)))
        except Error as error:
            assert str(error).isprintable(), seed
        else:
            opened += 1
            assert read_model(model_bytes(model)).inputs == model.inputs, seed
    assert 0 < opened < COUNT
