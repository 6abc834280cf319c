"""Assembles one shader: its bindings, its push constants, its functions and its template."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import jinja2
import numpy as np
from jinja2.bccache import Bucket

from onnx2gpu.codegen.executable import folded_grid
from onnx2gpu.codegen.scalar_text import ON_WORD_PAIRS, call, is_long, literal, type_name
from onnx2gpu.graph.dtypes import FLOAT16, INT32, DType, is_float
from onnx2gpu.graph.formulas import float_bits
from onnx2gpu.graph.host import pinned
from onnx2gpu.graph.sizes import Call, Expr, Size, ceil_div, is_live, terms_of
from onnx2gpu.limits import MAX_ELEMENTS
from onnx2gpu.planner.schedule import Use
from onnx2gpu.planner.storage import Storage
from onnx2gpu.targets import target_for
from onnx2gpu_runtime import cache as disk
from onnx2gpu_runtime.capabilities import Capabilities
from onnx2gpu_runtime.errors import UnsupportedError
from onnx2gpu_runtime.plan import MAX_CONSTANTS, Role, Shader, Status

_MAX_PUSHED_NUMBERS = 12
_MIN_BINDINGS_FOR_SIZES = 30
"""With fewer there may be none to spare, and live sizes are pushed like the others."""

SIZES = Storage(Role.INPUT, INT32, ())
"""A plan's live sizes. They change while its commands stay as they were recorded."""


class _CompiledTemplates(jinja2.BytecodeCache):
    """Compiling the templates takes as long as planning a network does."""

    def load_bytecode(self, bucket: Bucket) -> None:
        bucket.bytecode_from_string(disk.read("templates", bucket.key) or b"")

    def dump_bytecode(self, bucket: Bucket) -> None:
        disk.write("templates", bucket.key, bucket.bytecode_to_string())


@cache
def _templates() -> jinja2.Environment:
    return jinja2.Environment(
        loader=jinja2.PackageLoader("onnx2gpu_shaders", ""),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
        bytecode_cache=_CompiledTemplates(),
    )


def whole_subgroup(size: int | None, threads: int) -> int | None:
    """The size of subgroups, if a workgroup of so many threads fills them all."""
    return size if size and threads % size == 0 else None


class Code(NamedTuple):
    """A shader, and what its dispatch needs."""

    template: str
    shader: Shader
    uses: Sequence[Use]
    """In the order of its bindings."""
    groups: Size
    constants: Sequence[Size]
    """If it uses `SIZES`, each live one is pushed as its place there."""
    operations: Size
    """Multiplications and additions of kernels that compute much more than they read."""
    iterations: Size | None
    """How often it runs in a row, if it is repeated. The shader's `iteration` counts that."""


@dataclass
class Access:
    """How a shader uses a buffer."""

    name: str
    storage: Storage
    parts: int
    """Its bindings, of which shared memory needs none."""
    first_binding: int
    loads: set[int] = field(default_factory=set)
    """The lane counts that it is read with. Likewise for `stores`."""
    stores: set[int] = field(default_factory=set)
    shared: bool = False
    """Whether workgroups pass data through it. The template declares such a buffer itself."""

    @property
    def reads(self) -> bool:
        return self.shared or bool(self.loads)

    @property
    def writes(self) -> bool:
        return self.shared or bool(self.stores)


class Peak(NamedTuple):
    """A variable of `status.glsl`, and what it is checked for."""

    name: str
    type: str
    overflow: bool
    underflow: bool


class Source:
    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.accesses: dict[Storage, Access] = {}
        self.constants: dict[Size, str] = {}
        self.functions: list[str] = []
        self._types: set[str] = set()
        self._live: dict[str, None] = {}
        self._peaks: list[Peak] = []
        self._reach: Access | None = None

    @property
    def bindings(self) -> int:
        return sum(access.parts for access in self.accesses.values())

    def access(self, storage: Storage) -> Access:
        if storage not in self.accesses:
            if storage.nbytes // storage.dtype.itemsize > MAX_ELEMENTS:
                raise UnsupportedError(f"a tensor of {list(storage.shape)} has too many elements")
            limit = self.capabilities.max_binding_bytes
            parts = 1 if storage.nbytes <= limit else int(ceil_div(storage.nbytes, limit))
            parts *= storage.role is not Role.SHARED
            name = f"{storage.role.name.lower()}{len(self.accesses)}"
            self.accesses[storage] = Access(name, storage, parts, self.bindings)
            self.type(storage.dtype)
        return self.accesses[storage]

    def share(self, storage: Storage) -> int:
        """Bind a buffer that the template declares, reads and writes; return the binding."""
        access = self.access(storage)
        if access.parts > 1:
            raise UnsupportedError(f"{storage.nbytes} bytes of work space exceed one binding")
        access.shared = True
        return access.first_binding

    def split_k(self, partials: Storage, counters: Size) -> dict[str, int]:
        """Bind the partial sums and arrival counters of split-K (see `split_k.glsl`)."""
        return {
            "partials": self.share(partials),
            "counters": self.share(Storage(Role.COUNTERS, INT32, (counters,))),
        }

    @property
    def can_report(self) -> bool:
        """Whether the status is bound, or a binding is left for it."""
        return self._status is not None or self.bindings < self.capabilities.max_bindings

    def enable_reports(self) -> None:
        if self._status is None:
            self.share(Storage(Role.STATUS, INT32, (len(Status),)))

    def peak(self, overflow: bool, underflow: bool) -> Peak:
        """Declare a variable for the largest value of a tensor that is rounded to half."""
        self.enable_reports()
        name, type_ = f"peak{len(self._peaks)}", "uint" if overflow else "float"
        self._peaks.append(Peak(name, type_, overflow, underflow))
        return self._peaks[-1]

    def note_reach(self, storage: Storage) -> None:
        """Bind the buffer of `reach.glsl`."""
        self.share(storage)
        self._reach = self.accesses[storage]

    @property
    def _status(self) -> Access | None:
        return next((a for a in self.accesses.values() if a.storage.role is Role.STATUS), None)

    def type(self, dtype: DType) -> str:
        self._types.add(name := type_name(dtype))
        return name

    def call(self, function: str, dtype: DType, operand: DType, arguments: list[str]) -> str:
        """As `scalar_text.call`, if the device can."""
        if is_long(operand) and not self.capabilities.int64 and function not in ON_WORD_PAIRS:
            raise UnsupportedError(f"{function} of {operand} needs a device with 64-bit integers")
        self.type(operand)
        return call(function, dtype, operand, arguments)

    def size(self, size: Size) -> str:
        """An expression without positions."""
        if isinstance(size, int):
            # A greater one is a stride that only position 0 takes, so it may wrap around.
            return literal((size + 2**31) % 2**32 - 2**31, INT32)
        terms = (
            " * ".join([*(self._pushed(atom.expr) for atom in m), *[str(c)] * (c != 1 or not m)])
            for m, c in terms_of(size).items()
        )
        return f"({' + '.join(terms)})"

    def number(self, number: Any, dtype: DType) -> str:
        """A literal, or a push constant if that lets more nodes or calls share the shader."""
        name = self.type(dtype)
        if isinstance(number, Expr):
            if name == "float":
                return f"intBitsToFloat({self._pushed(Call(float_bits, number).expr)})"
            if not is_float(dtype) and -MAX_ELEMENTS <= number <= MAX_ELEMENTS:
                return call("cast", dtype, INT32, [self._pushed(number)])
            number = pinned(number)
        if name == "float" and len(self.constants) < _MAX_PUSHED_NUMBERS:
            with np.errstate(over="ignore"):
                if np.isfinite(number) and FLOAT16.type(number).item() != number:
                    return f"intBitsToFloat({self._pushed(float_bits(number))})"
        return literal(number, dtype)

    def _pushed(self, size: Size) -> str:
        name = self.constants.setdefault(size, f"constant{len(self.constants)}")
        if not is_live(size) or self.capabilities.max_bindings < _MIN_BINDINGS_FOR_SIZES:
            return name
        self.access(SIZES).loads.add(1)
        self._live[name] = None
        return f"live_{name}"

    def render(
        self,
        template: str,
        groups: Size,
        threads: int,
        subgroup: int | None = None,
        operations: Size = 0,
        iterations: Size | None = None,
        **parameters: Any,
    ) -> Code:
        """Finish the shader with a template, which is given the other keywords too."""
        parameters |= {"threads": threads, "subgroup": subgroup}
        text = self._text(f"{template}.comp", groups, iterations is not None, parameters)
        shader = Shader(text, self.bindings, subgroup)
        uses = [
            Use(x.storage, x.reads, x.writes, x.parts) for x in self.accesses.values() if x.parts
        ]
        return Code(template, shader, uses, groups, list(self.constants), operations, iterations)

    def _text(self, template: str, groups: Size, repeats: bool, parameters: dict[str, Any]) -> str:
        capabilities = self.capabilities
        parameters = parameters | {"core": target_for(capabilities).multiprocessor}
        if capabilities.max_loop_iterations and self.can_report:
            self.enable_reports()
        context = {
            "size": self.size,
            "functions": "\n".join(self.functions),
            # Software drivers take long to compile unrolled loops.
            "unroll_on_gpu": "dont_unroll" if capabilities.software else "unroll",
            **parameters,
        }
        body = _templates().get_template(template).render(context)
        folded = grid_columns = None
        if groups > capabilities.max_groups:
            folded = self.size(groups)
            grid_columns = self.size(folded_grid(groups, capabilities.max_groups)[0])
        buffers, tensors = map(_templates().get_template, ("buffers.glsl", "shared_tensor.glsl"))
        declarations = "".join(
            (buffers if access.parts else tensors).render(
                buffer=access,
                type=type_name(access.storage.dtype),
                part_bytes=capabilities.max_binding_bytes,
                qualified=capabilities.access_qualifiers,
                narrowest=1 if capabilities.narrow_storage else 4,
                size=self.size,
            )
            for access in list(self.accesses.values())
            if not access.shared and access.storage is not SIZES
        )
        if repeats:
            self.constants[0] = "iteration"
        self._check_limits()
        prelude = _templates().get_template("prelude.glsl")
        return prelude.render(
            parameters,
            types=self._types,
            constants=self.constants.values(),
            live=self._live,
            sizes=self.accesses.get(SIZES),
            status=self._status,
            words=Status,
            peaks=self._peaks,
            reach=self._reach,
            groups=folded,
            grid_columns=grid_columns,
            capabilities=capabilities,
            body=declarations + body,
        )

    def _check_limits(self) -> None:
        capabilities = self.capabilities
        if "double" in self._types and not capabilities.float64:
            raise UnsupportedError("this device has no float64")
        if len(self.constants) > MAX_CONSTANTS:
            raise UnsupportedError(f"a kernel depends on more than {MAX_CONSTANTS} open sizes")
        if self.bindings > capabilities.max_bindings:
            raise UnsupportedError(
                f"a kernel needs {self.bindings} bindings, "
                f"and this device has {capabilities.max_bindings}"
            )
