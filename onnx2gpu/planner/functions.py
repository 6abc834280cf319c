"""Writes the GLSL functions that templates call: loaders, and epilogues that store.

A function handles a vector of lanes. What is the same in every lane, and what can be loaded as
one vector, comes first; the rest is scalar code in a loop over the lanes, which drivers unroll.
"""

import operator
from collections.abc import Sequence

from onnx2gpu.graph.dtypes import FLOAT16, FLOAT32
from onnx2gpu.graph.sizes import (
    Atom,
    Call,
    Expr,
    Size,
    Variable,
    never_negative,
    same,
    terms_of,
    variables_of,
)
from onnx2gpu.planner import scalar_text
from onnx2gpu.planner.packing import VECTOR_BYTES, Storage
from onnx2gpu.planner.positions import Guard, start_of_vector, varies
from onnx2gpu.planner.source import Source
from onnx2gpu.planner.values import (
    Apply,
    Checked,
    Index,
    Load,
    Number,
    Provided,
    Select,
    Value,
    is_zero,
)
from onnx2gpu_runtime.plan import Role


def chunk_index(storage: Storage, address: Size, lane: Size, lanes: int) -> Size | None:
    """If the lanes are an aligned vector, where it starts, counted in single instructions."""
    start = start_of_vector(address, lane)
    if start is None or storage.dtype.itemsize > 4:
        return None
    chunk = min(lanes, VECTOR_BYTES // storage.dtype.itemsize)
    return start // chunk if same(start % chunk, 0) else None


def is_gather(load: Load, lane: Size, lanes: int) -> bool:
    return varies(load.address) and chunk_index(load.storage, load.address, lane, lanes) is None


class Function:
    """One function. Its `parameters` name the variables in the positions that it is given."""

    def __init__(
        self, source: Source, name: str, parameters: Sequence[str], lane: Size, lanes: int
    ) -> None:
        self.source, self.name, self.lane, self.lanes = source, name, lane, lanes
        self.parameters = [p if " " in p else f"int {p}" for p in parameters]
        self._before: list[str] = []
        self._each_lane: list[str] = []
        self._names: dict[Value | Atom, str] = {}

    def returns(self, value: Value) -> None:
        """Finish it as a loader of an array of lanes."""
        array = f"{self.source.type(value.dtype)}[{self.lanes}]"
        self._each_lane.append(f"values[lane] = {self._value(value)};")
        self._before.append(f"{array} values;")
        self._finish(array, "return values;")

    def moves_halves(self, value: Value) -> bool:
        """Whether the value is a stored vector of eight halves, or a choice between such."""
        if isinstance(value, Select):
            return not any(map(varies, value.guard)) and all(map(self.moves_halves, value.operands))
        if isinstance(value, Load):
            is_vector = self._chunk_index(value.storage, value.address) is not None
            return (
                value.storage.dtype == FLOAT16 and is_vector and not any(map(varies, value.guard))
            )
        return is_zero(value)

    def returns_halves(self, value: Value) -> None:
        """Finish it as a loader that leaves the bits alone, so nothing waits for the memory."""

        def bits(value: Value) -> str:
            if isinstance(value, Select):
                return (
                    f"({self._guard(value.guard)} ? {bits(value.inside)} : {bits(value.outside)})"
                )
            if isinstance(value, Load):
                access = self.source.access(value.storage)
                access.loads.add(self.lanes)
                index = self._index(self._chunk_index(value.storage, value.address) or 0)
                return f"fetch{self.lanes}_{access.name}({index}, {self._guard(value.guard)})"
            return "uvec4(0)"

        self._finish("uvec4", f"return {bits(value)};")

    def stores(
        self, value: Value, storage: Storage, address: Size, guard: Guard, overhang: Guard = ()
    ) -> None:
        """Finish it as an epilogue. Lanes that fail only `overhang` lie in padding."""
        access = self.source.access(storage)
        text, valid = self._value(value), self._guard(guard + overhang)
        after = []
        if storage.dtype == FLOAT16 and storage.role is Role.SCRATCH:
            self.source.enable_reports()
            self._before.append("bool overflow = false;")
            self._each_lane.append(f"overflow = overflow || ({valid} && overflows_half({text}));")
            after.append("report_overflow(overflow);")
        index = self._chunk_index(storage, address)
        if index is None or any(map(varies, guard)):
            access.stores.add(1)
            self._each_lane.append(
                f"store1_{access.name}({self._index(address)}, {text}, {valid});"
            )
        else:
            access.stores.add(self.lanes)
            whole = self._guard(tuple(c for c in guard + overhang if not varies(c)))
            self._before.append(f"{self.source.type(value.dtype)}[{self.lanes}] values;")
            self._each_lane.append(f"values[lane] = {text};")
            after.append(f"store{self.lanes}_{access.name}({self._index(index)}, values, {whole});")
        self._finish("void", *after)

    def _finish(self, result: str, *after: str) -> None:
        lines = self._before.copy()
        if self._each_lane:
            lines.append(f"[[unroll]] for (int lane = 0; lane < {self.lanes}; lane++) {{")
            lines += [*(f"    {line}" for line in self._each_lane), "}"]
        body = "".join(f"    {line}\n" for line in [*lines, *after])
        signature = f"{result} {self.name}({', '.join(self.parameters)})"
        self.source.functions.append(f"{signature} {{\n{body}}}\n")

    def _chunk_index(self, storage: Storage, address: Size) -> Size | None:
        return chunk_index(storage, address, self.lane, self.lanes)

    def _define(self, type_name: str, text: str, each_lane: bool) -> str:
        name = f"v{len(self._before) + len(self._each_lane)}"
        (self._each_lane if each_lane else self._before).append(f"{type_name} {name} = {text};")
        return name

    def _value(self, value: Value) -> str:
        if value not in self._names:
            self._names[value] = self._write(value)
        return self._names[value]

    def _write(self, value: Value) -> str:
        type_name = self.source.type(value.dtype)
        match value:
            case Number():
                return self.source.number(value.number, value.dtype)
            case Provided():
                return f"{value.name}[{'lane' if value.varies else 0}]"
            case Load():
                return self._load(value)
            case Index():
                text = f"{type_name}({self._index(value.position)})"
            case Apply():
                arguments = [self._value(x) for x in value.arguments]
                operand = value.arguments[-1].dtype
                if value.function == "cast" and (operand, value.dtype) == (FLOAT16, FLOAT32):
                    return arguments[0]
                text = scalar_text.call(value.function, value.dtype, operand, arguments)
            case Select():
                inside, outside = map(self._value, value.operands)
                text = f"{self._guard(value.guard)} ? {inside} : {outside}"
            case Checked():
                self.source.enable_reports()
                index, limit = self._value(value.index), self.source.size(value.limit)
                text = f"checked_index({index}, {limit}, {self._guard(value.guard)})"
        return self._define(type_name, text, value.varies)

    def _load(self, load: Load) -> str:
        access, type_name = self.source.access(load.storage), self.source.type(load.dtype)
        index = self._chunk_index(load.storage, load.address)
        if index is None:
            access.loads.add(1)
            text = f"load1_{access.name}({self._index(load.address)}, {self._guard(load.guard)})"
            return self._define(type_name, text, load.varies)
        by_lane = tuple(filter(varies, load.guard))
        whole = self._guard(tuple(c for c in load.guard if not varies(c)))
        (access.edge_loads if by_lane else access.loads).add(self.lanes)
        function = f"load{self.lanes}_{'edge_' if by_lane else ''}{access.name}"
        text = f"{function}({self._index(index)}, {whole})"
        element = f"{self._define(f'{type_name}[{self.lanes}]', text, False)}[lane]"
        if by_lane:
            masked = f"{self._guard(by_lane)} ? {element} : {type_name}(0)"
            return self._define(type_name, masked, True)
        return element

    def _guard(self, guard: Guard) -> str:
        tests = dict.fromkeys(f"{self._index(condition)} >= 0" for condition in guard)
        return f"({' && '.join(tests)})" if tests else "true"

    def _index(self, size: Size) -> str:
        if not variables_of(size):
            return self.source.size(size)
        terms = []
        for monomial, coefficient in terms_of(size).items():
            factors = [self._atom(atom) for atom in monomial if atom.variables]
            sizes = tuple(atom for atom in monomial if not atom.variables)
            if sizes or coefficient != 1 or not factors:
                factors.append(
                    self.source.size(Expr({sizes: coefficient}) if sizes else coefficient)
                )
            terms.append(" * ".join(factors))
        return " + ".join(terms)

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Variable):
            return self._value(atom.source) if atom.source else atom.name
        if atom not in self._names:
            assert isinstance(atom, Call)
            function = atom.function.__name__
            if atom.function in (operator.floordiv, operator.mod):
                function = "quotient" if atom.function is operator.floordiv else "remainder"
                function = function if never_negative(atom.arguments[0]) else f"signed_{function}"
            text = f"{function}({', '.join(map(self._index, atom.arguments))})"
            self._names[atom] = self._define("int", text, varies(atom.expr))
        return self._names[atom]
