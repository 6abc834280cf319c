"""Writes the GLSL functions that templates call: loaders, and epilogues that store.

A function handles a vector of lanes. What is the same in every lane, and what can be loaded as
one vector, comes first; the rest is scalar code in a loop over the lanes, which drivers unroll.
"""

import itertools
import operator
from collections.abc import Sequence
from dataclasses import replace

from onnx2gpu.codegen.ranges import watch_for
from onnx2gpu.codegen.source import Source
from onnx2gpu.graph.dtypes import FLOAT16, INT32, UINT8, DType, is_code, is_float
from onnx2gpu.graph.sizes import (
    Atom,
    Call,
    Expr,
    Size,
    Variable,
    never_negative,
    terms_of,
    variables_of,
)
from onnx2gpu.planner.positions import Mask, conditions, varies
from onnx2gpu.planner.storage import Storage
from onnx2gpu.planner.values import (
    Apply,
    Checked,
    Index,
    Load,
    Number,
    Provided,
    Select,
    Value,
    chunk_index,
    is_zero,
    loads,
)
from onnx2gpu_runtime.plan import Role

_ZEROS = "uvec4(0)"


def _is_filling(value: Value) -> bool:
    """Zero, or one code for all lanes, such as the zero point that pads a convolution."""
    return is_zero(value) or (is_code(value.dtype) and not value.varies)


def _must_wait(value: Value) -> bool:
    """Whether it cannot be prefetched: data says where it is, or the kernel has yet to write it."""
    own = any(v.source for position in value.positions for v in variables_of(position))
    own |= isinstance(value, Load) and value.storage.role is Role.SHARED
    return own or any(map(_must_wait, value.operands))


class Function:
    """One function. Its `parameters` name the variables in the positions that it is given.

    If it `prefetches`, its loads go into a second function, `prefetch_NAME`, which returns the
    raw words as a `Words_NAME` for the template to pass on later. Nothing touches those words
    in between, so other work can go on while the memory answers.
    """

    def __init__(
        self,
        source: Source,
        name: str,
        parameters: Sequence[str],
        lane: Size,
        lanes: int,
        prefetches: bool = False,
    ) -> None:
        self.source, self.name, self.lane, self.lanes = source, name, lane, lanes
        self.parameters = [p if " " in p else f"int {p}" for p in parameters]
        self._before: list[str] = []
        self._each_lane: list[str] = []
        self._names: dict[Value | Atom, str] = {}
        self._members: list[str] = []
        self._early = None
        if prefetches:
            positions = [p for p in parameters if " " not in p]
            self._early = Function(source, f"prefetch_{name}", positions, lane, lanes)
            self._early._before.append(f"Words_{name} words;")
            self.parameters.append(f"Words_{name} words")

    def returns(self, value: Value, to_half: bool = False) -> None:
        """Finish it as a loader of an array of lanes, which the template may round `to_half`."""
        array = f"{self.source.type(value.dtype)}[{self.lanes}]"
        self._each_lane.append(f"values[lane] = {self._value(value)};")
        self._before.append(f"{array} values;")
        self._finish(array, *(self._watch(value) if to_half else ()), "return values;")

    def moves_bits(self, value: Value, dtype: DType) -> bool:
        """Whether the value is a vector that is stored in this type, or a choice between such."""
        if _is_filling(value):
            return True
        if isinstance(value, Select):
            is_simple = len(value.mask) == 1 or _is_filling(value.outside)
            by_vector = is_simple and not any(map(varies, value.mask))
            return by_vector and all(self.moves_bits(x, dtype) for x in value.operands)
        if isinstance(value, Load):
            is_vector = self._chunk_index(value.storage, value.address) is not None
            return value.storage.dtype == dtype and is_vector and not any(map(varies, value.mask))
        return False

    def returns_codes(self, value: Value) -> None:
        """Finish it as a loader of packed int8. An unsigned code becomes the one 128 less."""
        flipped = " ^ 0x80808080u" * (value.dtype == UINT8)
        if self.moves_bits(value, value.dtype):
            self.returns_bits(value, flipped)
            return
        self._each_lane.append(
            f"codes[lane / 4] |= to_bits_{value.dtype}({self._value(value)}) << (lane % 4 * 8);"
        )
        self._before.append("uvec4 codes = uvec4(0);")
        self._finish("uvec4", f"return codes{flipped};")

    def returns_bits(self, value: Value, then: str = "") -> None:
        """Finish it as a loader that unpacks nothing."""
        early = self._early or self
        words = self._hold(early, "uvec4", early._bits(value, 0), False)
        self._finish("uvec4", f"return {words}{then};")

    def returns_nibbles(self, word: Value, zero: Value, scale: Value) -> None:
        """Finish it as a loader of eight halves, which it makes of a word of codes."""
        arguments = ", ".join(map(self._value, (word, zero, scale)))
        self._finish("uvec4", f"return halves_of_nibbles({arguments});")

    def keeps(self, value: Value, mask: Mask) -> None:
        """Leave the lanes in the template's `kept`, and in `is_kept` whether the vector exists."""
        self._each_lane.append(f"kept[lane] = {self._value(value)};")
        self._before.append(f"is_kept = {self._mask(mask)};")

    def stores(
        self,
        value: Value,
        storage: Storage,
        address: Size,
        mask: Mask,
        overhang: Mask = (),
        reach: Storage | None = None,
    ) -> None:
        """Finish it as an epilogue. Lanes that fail only `overhang` lie in padding."""
        access = self.source.access(storage)
        text, valid = self._value(value), self._mask(mask + overhang)
        whole = self._mask(tuple(c for c in mask + overhang if not varies(c)))
        is_rounded = storage.dtype == FLOAT16 and storage.role is Role.SCRATCH
        after = self._watch(value, mask + overhang) if is_rounded else []
        if reach:
            self.source.note_reach(reach)
            self._each_lane.append(f"raise_reach({text}, {valid});")
        index = self._chunk_index(storage, address)
        if index is None or any(map(varies, mask)):
            access.stores.add(1)
            self._each_lane.append(
                f"store1_{access.name}({self._index(address)}, {text}, {valid});"
            )
        else:
            access.stores.add(self.lanes)
            self._before.append(f"{self.source.type(value.dtype)}[{self.lanes}] values;")
            self._each_lane.append(f"values[lane] = {text};")
            after.append(f"store{self.lanes}_{access.name}({self._index(index)}, values, {whole});")
        self._finish("void", *after)

    def adds_up(self, value: Value, stored: DType, mask: Mask) -> None:
        """Add a value to the thread's `own_sums`, as a later kernel would load it."""
        text, valid = self._value(value), self._mask(mask)
        if stored == FLOAT16:
            text = f"from_bits_float16(pack_halves({text}, 0.0))"
        self._each_lane.append(f"own_sums[lane] += {valid} ? {text} : 0.0;")

    def _watch(self, value: Value, mask: Mask = ()) -> list[str]:
        """Check the range of a value that is rounded to half. Returns what follows the lanes."""
        if not (watch := watch_for(value)):
            return []
        peak, text = self.source.peak(watch.overflow, watch.underflow), self._value(watch.value)
        by_lane = self._mask(tuple(filter(varies, mask)))
        whole = self._mask(tuple(c for c in mask if not varies(c)))
        self._before.append(f"{peak.type} own_peak = {peak.type}(0);")
        self._each_lane.append(f"raise_peak(own_peak, {text}, {by_lane});")
        return [f"if ({whole}) {peak.name} = max({peak.name}, own_peak);"]

    def _finish(self, result: str, *after: str) -> None:
        if self._early:
            members = "".join(f"    {m};\n" for m in self._members or ["bool none"])
            self.source.functions.append(f"struct Words_{self.name} {{\n{members}}};\n")
            self._early._finish(f"Words_{self.name}", "return words;")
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
                text = self.source.call("cast", value.dtype, INT32, [self._index(value.position)])
            case Apply():
                arguments = [self._value(x) for x in value.arguments]
                operand = value.arguments[-1].dtype
                if value.function == "cast" and type_name == self.source.type(operand) == "float":
                    return arguments[0]
                if value.function.startswith("expect_"):
                    self.source.enable_reports()
                text = self.source.call(value.function, value.dtype, operand, arguments)
            case Select() if self._is_choice_of_vectors(value):
                early, storage = self._early or self, next(loads(value)).storage
                chunks = range(self.lanes // storage.chunk(self.lanes))
                fetches = [early._bits(value, chunk) for chunk in chunks]
                text = self._lane_of(early, fetches, storage.dtype)
            case Select():
                inside, outside = map(self._value, value.operands)
                text = f"{self._mask(value.mask)} ? {inside} : {outside}"
            case Checked():
                self.source.enable_reports()
                index, limit = self._value(value.index), self.source.size(value.limit)
                text = f"checked_index({index}, {limit}, {self._mask(value.mask)})"
        return self._define(type_name, text, value.varies)

    def _load(self, load: Load) -> str:
        stored = load.storage.dtype
        fetcher = self if _must_wait(load) else self._early or self
        fetches = fetcher._fetches(load)
        type_name = self.source.type(load.dtype)
        if self._chunk_index(load.storage, load.address) is None:
            word_type = "uvec2" if stored.itemsize > 4 else "uint"
            bits = self._hold(fetcher, word_type, fetches[0], load.varies)
            return self._define(type_name, f"from_bits_{stored.name}({bits})", load.varies)

        text = self._lane_of(fetcher, fetches, stored)
        if by_lane := tuple(filter(varies, load.mask)):
            text = f"{self._mask(by_lane)} ? {text} : {type_name}(0)"
        return self._define(type_name, text, True)

    def _lane_of(self, fetcher: "Function", fetches: list[str], stored: DType) -> str:
        array = f"uvec4[{len(fetches)}]"
        chunks = self._hold(fetcher, array, f"{array}({', '.join(fetches)})", False)
        if stored == FLOAT16:
            return f"half_at({chunks}[0], lane)"
        chunk = self.lanes // len(fetches)
        bits = f"bits_at({chunks}[lane / {chunk}], lane % {chunk}, {8 * stored.itemsize})"
        return f"from_bits_{stored.name}({bits})"

    def _is_choice_of_vectors(self, value: Select) -> bool:
        """As of a concatenation, whose parts can then share their registers."""
        read = list(itertools.islice(loads(value), 2))
        if len(read) < 2 or not is_float(value.dtype):
            return False
        return self.moves_bits(value, read[0].storage.dtype) and not _must_wait(value)

    def _bits(self, value: Value, chunk: int, mask: Mask = (), otherwise: str = _ZEROS) -> str:
        """Choices become loads into the same registers, of which at most one happens."""

        def chosen(mask: Mask, text: str, otherwise: str) -> str:
            return f"({self._mask(mask)} ? {text} : {otherwise})"

        if is_zero(value):
            return otherwise
        if _is_filling(value):
            code = f"to_bits_{value.dtype}({self._value(value)})"
            return chosen(mask, f"uvec4({code} * 0x01010101u)", otherwise)
        if isinstance(value, Select):
            if len(value.mask) == 1 or is_zero(value.outside):
                others = self._bits(value.outside, chunk, (*mask, -1 - value.mask[0]), otherwise)
            else:
                outside = self._bits(value.outside, chunk, mask, otherwise)
                others = chosen(mask + value.mask, _ZEROS, outside)
            return self._bits(value.inside, chunk, mask + value.mask, others)
        assert isinstance(value, Load)
        return self._fetches(replace(value, mask=value.mask + mask), otherwise)[chunk]

    def _fetches(self, load: Load, otherwise: str = _ZEROS) -> list[str]:
        """The instructions of a load: one for a scalar, and one for each chunk of a vector."""
        access = self.source.access(load.storage)
        first = self._chunk_index(load.storage, load.address)
        access.loads.add(lanes := 1 if first is None else self.lanes)
        function = f"fetch{lanes}_{access.name}"
        if first is None:
            return [f"{function}({self._index(load.address)}, {self._mask(load.mask)})"]
        whole = tuple(c for c in load.mask if not varies(c))
        chunk = load.storage.chunk(lanes)
        chunks = load.storage.nbytes // (chunk * load.storage.dtype.itemsize)
        fetches = []
        for index in (first + i for i in range(lanes // chunk)):
            # Where lanes are masked one by one, none of a chunk's may exist.
            exists = conditions(index, chunks - 1 - index) if len(whole) < len(load.mask) else ()
            inside = self._mask(whole + exists)
            fetches.append(f"{function}({self._index(index)}, {inside}, {otherwise})")
        return fetches

    def _hold(self, fetcher: "Function", type_name: str, text: str, each_lane: bool) -> str:
        """Name fetched words, in this function's own variables or in those that it is passed."""
        if fetcher is self:
            return self._define(type_name, text, each_lane)
        name = f"w{len(self._members)}"
        self._members.append(f"{type_name} {name}{f'[{self.lanes}]' * each_lane}")
        name = f"words.{name}{'[lane]' * each_lane}"
        (fetcher._each_lane if each_lane else fetcher._before).append(f"{name} = {text};")
        return name

    def _mask(self, mask: Mask) -> str:
        tests = dict.fromkeys(f"{self._index(condition)} >= 0" for condition in mask)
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
