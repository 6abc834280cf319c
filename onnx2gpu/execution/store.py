"""Keeps segments in the user's cache, so that a second process neither traces nor plans.

A key covers all that a segment depends on, so a stale or foreign entry is never found. Each site
has an index, which holds the guards of its segments.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import cache, cached_property
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import Any

import numpy as np
import xxhash

from onnx2gpu.execution.bodies import Bodies, Site
from onnx2gpu.execution.segment import Segment
from onnx2gpu.execution.serialization import Codec
from onnx2gpu.execution.signature import Signature
from onnx2gpu.execution.values import Value
from onnx2gpu.graph.digest import digest
from onnx2gpu.graph.formulas import Formulas
from onnx2gpu.model import Body, Initializer, graphjson
from onnx2gpu.model.stored import StoredArray
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime import cache as disk
from onnx2gpu_runtime import threads
from onnx2gpu_runtime.plan import Array

MAX_STORED = 32
"""Segments for one site."""
_KIND = "plans"
_PACKAGES = "onnx2gpu", "onnx2gpu_runtime", "onnx2gpu_shaders"
_SOURCES = ".py", ".comp", ".glsl", ".toml"
_HASHING_THREADS = min(threads.CORES, 4)
_LARGE_BYTES = 1 << 20

Entry = tuple[Signature, Formulas, str]
"""What decides whether a segment serves a call, and the key that it is stored under."""


class SegmentStore:
    def __init__(self, bodies: Bodies, tune: bool) -> None:
        self._bodies, self._tune = bodies, tune
        self._body_key = cache(_body_key)

    def find(self, site: Site, options: Options, values: Mapping[str, Value]) -> Segment | None:
        """The oldest that serves these values, which is the one that its process began with."""
        for signature, formulas, key in self._index(self._key(site, options)):
            symbols = signature.symbols(signature.bind(values)[1])
            serves = symbols is not None and formulas.compiled()(symbols) is not None
            if serves and (data := disk.read(_KIND, key)):
                segment: Segment = self._codec.decode(data)
                return segment
        return None

    def save(self, site: Site, options: Options, segment: Segment) -> None:
        """`options` are those that the compile began with, and so that the next will look for."""
        site_key = self._key(site, options)
        guards = segment.signature, segment.formulas
        key = digest(site_key, self._codec.encode(guards))
        disk.write(_KIND, key, self._codec.encode(segment))
        others = [entry for entry in self._index(site_key) if entry[-1] != key]
        disk.write(_KIND, site_key, self._codec.encode((*others, (*guards, key))[-MAX_STORED:]))

    def _index(self, site_key: str) -> tuple[Entry, ...]:
        data = disk.read(_KIND, site_key)
        return self._codec.decode(data) if data else ()

    def _key(self, site: Site, options: Options) -> str:
        body, start, overridden, read_back, batch, broken = site
        sets: Iterable[Iterable[Any]] = (
            broken,
            overridden,
            read_back,
            self._bodies.on_host(body),
            self._bodies.in_place(site),
            options.wide,
        )
        where = self._body_key(body), self._bodies.is_main(body), start, batch, *map(sorted, sets)
        how = options.capabilities, options.half, self._tune
        return digest(source_digest(), self._model_key, where, how)

    @cached_property
    def _encoded_model(self) -> tuple[bytes, list[Array | StoredArray]]:
        return graphjson.encode(self._bodies.model)

    @cached_property
    def _codec(self) -> Codec:
        return Codec(self._encoded_model[1])

    @cached_property
    def _model_key(self) -> str:
        """It covers the weights' contents, since tracing and planning may read them."""
        text, arrays = self._encoded_model
        large = [x for x in arrays if isinstance(x, np.ndarray) and x.nbytes >= _LARGE_BYTES]
        digests: dict[int, bytes] = {}
        threads.in_parallel(
            lambda x: digests.update({id(x): _array_digest(x)}), large, _HASHING_THREADS
        )
        contents = [(x.dtype.name, digests.get(id(x)) or _array_digest(x)) for x in arrays]
        return digest(xxhash.xxh3_128_digest(text), contents)


@cache
def source_digest() -> str:
    """Of the product itself, with its shader templates and targets."""
    running = xxhash.xxh3_128(np.__version__.encode())
    for package in _PACKAGES:
        for source in _sources(files(package)):
            running.update(source.read_bytes())
    return running.hexdigest()


def _sources(folder: Traversable) -> Iterator[Traversable]:
    for item in sorted(folder.iterdir(), key=lambda item: item.name):
        if item.name.endswith(_SOURCES):
            yield item
        elif item.name != "__pycache__" and item.is_dir():
            yield from _sources(item)


def _array_digest(array: Array | StoredArray) -> bytes:
    if isinstance(array, StoredArray):
        return array.digest()
    return xxhash.xxh3_128_digest(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _body_key(body: Body) -> str:
    """Within a model, names tell its own nodes apart, and attributes those that running adds."""
    nodes = [
        (node.outputs, [x for x in node.attributes.items() if _is_plain(x[1])])
        for node in body.nodes
    ]
    return digest(body.inputs, body.outputs, nodes)


def _is_plain(attribute: object) -> bool:
    items = attribute if isinstance(attribute, list) else [attribute]
    return not any(isinstance(item, Body | Initializer) for item in items)
