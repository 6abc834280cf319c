"""The bodies of a model that calls run, and what is worked out once about each."""

from dataclasses import replace
from functools import cache
from typing import TypeAlias

from onnx2gpu.execution.splitting import last_uses
from onnx2gpu.importer.constants import initializer_tensor
from onnx2gpu.model import Body, Model, Node
from onnx2gpu_runtime.plan import Status

TO_HOST = Body(("\0in",), ("\0out",), (Node("constant", "Identity", 1, ("\0in",), ("\0out",)),))
"""Computes a constant that was left to the device, and reads it back."""

Site: TypeAlias = tuple[Body, int, frozenset[str], frozenset[str], str | None, frozenset[Status]]
"""Where a segment starts: a body, the first node, the overridden initializers, what was just read
back for it, the batch to upload in slices, and the assumptions of `graph.speculation` to do
without."""
InPlace: TypeAlias = tuple[tuple[str, str], ...]
"""Outputs, each with the input whose array the caller wants it in."""


class Bodies:
    def __init__(self, model: Model) -> None:
        self.model = model
        self.constant = cache(lambda name: initializer_tensor(name, model.initializers[name]))
        self.last_uses = cache(last_uses)
        self._on_host = {body: frozenset(body.outputs) for body in (model.body, TO_HOST)}
        self._selections: dict[object, Body] = {
            (model.body.outputs, self._on_host[model.body], ()): model.body
        }
        self._in_place: dict[Body, InPlace] = {}

    def selection(
        self, outputs: tuple[str, ...], on_host: frozenset[str], in_place: InPlace
    ) -> Body:
        """The model's body, planned for only these outputs, and to read back only some."""
        new = replace(self.model.body, outputs=outputs)
        body = self._selections.setdefault((outputs, on_host, in_place), new)
        self._on_host[body], self._in_place[body] = on_host, in_place
        return body

    def is_main(self, body: Body) -> bool:
        return body in self._on_host and body is not TO_HOST

    def on_host(self, body: Body) -> frozenset[str]:
        """The outputs that the caller takes as NumPy arrays."""
        return self._on_host.get(body, frozenset())

    def in_place(self, site: Site) -> InPlace:
        """Later segments have none, as an input may have got other names by then."""
        body, start, *_ = site
        return () if start else self._in_place.get(body, ())
