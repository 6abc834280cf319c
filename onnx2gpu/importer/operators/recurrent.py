"""LSTM, GRU and RNN.

Each is a cell of scalar arithmetic. The rest is shared: one product projects the inputs of all
steps, and views or lookups turn a backward direction into a forward one.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import BOOL, INT32
from onnx2gpu.graph.movement import (
    concat,
    iota,
    lookup,
    move_axis,
    narrow,
    pad,
    reindex,
    reshape,
    squeeze,
    take,
    transpose,
    unsqueeze,
)
from onnx2gpu.graph.recurrence import Phase, Recurrence, Scalars
from onnx2gpu.graph.scattering import checked
from onnx2gpu.graph.sizes import Size
from onnx2gpu.graph.tensor import Tensor, apply, cast, constant, expand, full, where
from onnx2gpu.importer.operators import activations as functions
from onnx2gpu.importer.operators.arguments import check_choice, check_rank, widened
from onnx2gpu.importer.operators.arithmetic import clamp
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError

_ACTIVATIONS: dict[str, tuple[Callable[..., Tensor], dict[str, float]]] = {
    "relu": (functions.relu, {}),
    "tanh": (partial(apply, "tanh"), {}),
    "sigmoid": (partial(apply, "sigmoid"), {}),
    "softsign": (functions.softsign, {}),
    "softplus": (functions.softplus, {}),
    "elu": (functions.elu, {"alpha": 1.0}),
    "leakyrelu": (functions.leaky_relu, {"alpha": 0.01}),
    "thresholdedrelu": (functions.thresholded_relu, {"alpha": 1.0}),
    "hardsigmoid": (functions.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "affine": (lambda x, alpha, beta: x * alpha + beta, {"alpha": 1.0, "beta": 0.0}),
    "scaledtanh": (
        lambda x, alpha, beta: apply("tanh", x * beta) * alpha,
        {"alpha": 1.0, "beta": 1.0},
    ),
}
"""With the defaults of the parameters that each takes."""
_IS_BACKWARD = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class Layer:
    """What the three operators share. The last vector of the state is the direction's number."""

    def __init__(
        self,
        gates: int,
        default_activations: Sequence[str],
        x: Tensor,
        weights: Tensor,
        recurrence: Tensor,
        lengths: Tensor | None,
        *,
        hidden_size: int | None = None,
        direction: str = "forward",
        layout: int = 0,
        clip: float | None = None,
        activations: Sequence[str] = (),
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        output_sequence: int = 0,
    ) -> None:
        check_choice("direction", direction, _IS_BACKWARD)
        check_choice("layout", layout, (0, 1))
        self.is_backward = _IS_BACKWARD[direction]
        self.directions = len(self.is_backward)
        count = len(default_activations)
        names = activations or [*default_activations] * self.directions
        if len(names) < count * self.directions:
            raise ModelError(f"expected {count * self.directions} activations, not {list(names)}")
        supplies = {"alpha": iter(activation_alpha), "beta": iter(activation_beta)}
        made = [_activation(name, supplies) for name in names[: count * self.directions]]
        self._activations = [made[number::count] for number in range(count)]

        if x.rank != 3:
            raise ModelError(f"X must have 3 axes, not the shape {list(x.shape)}")
        self.x = move_axis(x, layout, 0)
        self.steps, self.batch, features = self.x.shape
        self.gates, self.layout, self.clip = gates, layout, clip
        check_rank(recurrence, 3)
        self.units = hidden_size or int(recurrence.shape[-1])
        rows = self.directions, gates * self.units
        self.weights = _with_shape("W", weights, *rows, features)
        self.recurrence = _with_shape("R", recurrence, *rows, self.units)
        self.lengths = None
        if lengths is not None:
            lengths = _with_shape("sequence_lens", lengths, self.batch)
            beyond = self.steps + 1  # so that a negative length is out of range too
            self.lengths = checked(where(lengths < 0, lengths - beyond, lengths), beyond)

    def activate(self, number: int, x: Tensor, state: Scalars, clips: bool = True) -> Tensor:
        if clips and self.clip is not None:
            x = clamp(x, -self.clip, self.clip)
        first, last = self._activations[number][0], self._activations[number][-1]
        if (first.func, first.keywords) == (last.func, last.keywords):
            return first(x)
        return where(state[-1] > 0, last(x), first(x))

    def per_unit(self, name: str, x: Tensor | None, count: int) -> list[Tensor]:
        """Cut a bias or the peepholes into vectors of [directions, 1, 1, units]."""
        shape = self.directions, count * self.units
        x = full(shape, 0, self.x.dtype) if x is None else _with_shape(name, x, *shape)
        stacked = widened(reshape(x, [self.directions, 1, count, self.units]))
        return [narrow(stacked, 2, number, 1) for number in range(count)]

    def initial(self, name: str, x: Tensor | None) -> Tensor:
        """A vector of [directions, batch, 1, units], or one that broadcasts to that."""
        if x is None:
            return widened(full((), 0, self.x.dtype))
        lengths = (self.batch, self.directions) if self.layout else (self.directions, self.batch)
        x = move_axis(_with_shape(name, x, *lengths, self.units), self.layout, 0)
        return widened(unsqueeze(x, 2))

    def run(
        self, biases: Sequence[Tensor], state: Sequence[Tensor], phases: Sequence[Phase]
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the state's first vector at each step, and its first and last at the end."""
        numbers = cast(iota(self.directions, INT32, trailing=3), state[0].dtype)
        shape = self.directions, self.batch, 1, self.units
        initial = concat([expand(vector, shape) for vector in (*state, numbers)], 2)
        weights = reshape(self.recurrence, [self.directions, self.gates, self.units, self.units])
        history: Tensor = Recurrence(self._projected(biases), weights, initial, phases)
        if history.is_empty:
            history = full(history.shape, 0, history.dtype)
        first, last = (cast(take(history, constant(n), 3), self.x.dtype) for n in (0, -1))

        outputs = self._in_order_of_steps(first)
        if self.lengths is not None:
            outputs = where(iota(self.steps, INT32, 3) < unsqueeze(self.lengths, 1), outputs, 0)
        outputs = move_axis(outputs, 2, 0) if self.layout else outputs
        return outputs, self._final(first), self._final(last)

    def _projected(self, biases: Sequence[Tensor]) -> Tensor:
        """[steps, directions, batch, gates, units]."""
        columns = self.directions * self.gates * self.units
        weights = transpose(reshape(self.weights, [columns, self.weights.shape[-1]]), [1, 0])
        sums = widened(matmul(self.x, weights)) + reshape(concat(biases, 2), [columns])
        shape = self.steps, self.batch, self.directions, self.gates, self.units
        return self._in_order_of_steps(move_axis(reshape(sums, shape), 2, 1))

    def _in_order_of_steps(self, x: Tensor) -> Tensor:
        """Reverse time in the backward direction of [steps, directions, batch, ...], or undo it."""
        if x.is_empty or not any(self.is_backward):
            return x
        if self.lengths is None:

            def locate(position: tuple[Size, ...]) -> tuple[Size, ...]:
                step, direction, *rest = position
                backward = 1 if self.is_backward[0] else direction
                return step + backward * (self.steps - 1 - 2 * step), direction, *rest

            return reindex(x, x.shape, locate)
        later = range(3, x.rank)
        backward = unsqueeze(constant(self.is_backward, BOOL), 0, 2, *later)
        ends = unsqueeze(self.lengths, 0, 1, *later)
        steps = iota(self.steps, INT32, trailing=x.rank - 1)
        times = where(backward & (steps < ends), ends - 1 - steps, steps)
        return lookup(x, [times, *range(1, x.rank)], x.shape)

    def _final(self, history: Tensor) -> Tensor:
        """It is zero after no steps at all, as in ONNX Runtime."""
        padded = pad(history, [1, 0, 0, 0], [0] * 4)
        if self.lengths is None:
            final = squeeze(narrow(padded, 0, self.steps, 1), 0)
        else:
            final = lookup(padded, [unsqueeze(self.lengths, 1), 0, 1, 2], history.shape[1:])
        return move_axis(final, 0, self.layout)


def _with_shape(name: str, x: Tensor, *shape: Size) -> Tensor:
    if x.shape != shape:
        raise ModelError(f"{name} must have the shape {list(shape)}, not {list(x.shape)}")
    return reshape(x, shape)


def _activation(name: str, supplies: dict[str, Iterator[float]]) -> partial[Tensor]:
    check_choice("an activation", name.lower(), _ACTIVATIONS)
    function, defaults = _ACTIVATIONS[name.lower()]
    return partial(function, **{key: next(supplies[key], value) for key, value in defaults.items()})


@operator("RNN", like=Layer)
def rnn(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = Layer(1, ["Tanh"], x, weights, recurrence, lengths, **attributes)

    def update(products: Scalars, inputs: Scalars, state: Scalars) -> Scalars:
        return [layer.activate(0, inputs[0] + products[0], state)]

    own, recurrent = layer.per_unit("B", bias, 2)
    state = [layer.initial("initial_h", hidden)]
    return layer.run([own + recurrent], state, [Phase(0, range(1), (0,), update)])[:2]


@operator("GRU", like=Layer)
def gru(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = Layer(3, ["Sigmoid", "Tanh"], x, weights, recurrence, lengths, **attributes)

    def gates(products: Scalars, inputs: Scalars, state: Scalars) -> Scalars:
        return [layer.activate(0, inputs[gate] + products[gate], state) for gate in (0, 1)]

    def blend(keep: Tensor, candidate: Tensor, state: Scalars) -> Scalars:
        return [(1 - keep) * layer.activate(1, candidate, state) + keep * state[0]]

    def all_at_once(products: Scalars, inputs: Scalars, state: Scalars) -> Scalars:
        keep, reset = gates(products, inputs, state)
        return blend(keep, inputs[2] + reset * (products[2] + state[1]), state)

    def until_reset(products: Scalars, inputs: Scalars, state: Scalars) -> Scalars:
        keep, reset = gates(products, inputs, state)
        return keep, reset * state[0]

    def after_reset(products: Scalars, inputs: Scalars, state: Scalars) -> Scalars:
        return blend(state[1], inputs[2] + products[0], state)

    biases, first = layer.per_unit("B", bias, 6), layer.initial("initial_h", hidden)
    sums = [biases[gate] + biases[3 + gate] for gate in range(3)]
    if linear_before_reset:
        phases = [Phase(0, range(3), (0,), all_at_once)]
        return layer.run([*sums[:2], biases[2]], [first, biases[5]], phases)[:2]
    phases = [Phase(0, range(2), (1, 2), until_reset), Phase(2, range(2, 3), (0,), after_reset)]
    unused = full((), 0, first.dtype)
    return layer.run(sums, [first, unused, unused], phases)[:2]


@operator("LSTM", like=Layer)
def lstm(
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    hidden: Tensor | None = None,
    cell: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> tuple[Tensor, ...]:
    layer = Layer(4, ["Sigmoid", "Tanh", "Tanh"], x, weights, recurrence, lengths, **attributes)

    def update(products: Scalars, inputs: Scalars, state: Scalars) -> Scalars:
        def gate(number: int, seen: Tensor) -> Tensor:
            total = inputs[number] + products[number]
            total = total if peepholes is None else total + state[2 + number] * seen
            return layer.activate(0, total, state)

        admit = gate(0, state[1])
        keep = 1 - admit if input_forget else gate(2, state[1])
        memory = keep * state[1] + admit * layer.activate(1, inputs[3] + products[3], state)
        return gate(1, memory) * layer.activate(2, memory, state, clips=False), memory

    biases = layer.per_unit("B", bias, 8)
    state = [layer.initial("initial_h", hidden), layer.initial("initial_c", cell)]
    state += [] if peepholes is None else layer.per_unit("P", peepholes, 3)
    sums = [biases[gate] + biases[4 + gate] for gate in range(4)]
    return layer.run(sums, state, [Phase(0, range(4), (0, 1), update)])
