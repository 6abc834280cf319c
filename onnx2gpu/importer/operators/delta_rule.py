"""The recurrence of linear attention, computed for many tokens at once.

Each head has a state S of [key size, value size], and each token does this:

    S = exp(decay) * S
    u = beta * (v - k S)        or u = v, without the delta rule
    S = S + outer(k, u)
    output = q S

Within a chunk of tokens, all the u follow from the state before the chunk by a triangular system.
That makes a chunk an affine map of the state, and a scan composes those maps.
"""

from operator import add, mul
from typing import NamedTuple

from onnx2gpu.graph.contraction import matmul
from onnx2gpu.graph.dtypes import INT32
from onnx2gpu.graph.movement import concat, iota, move_axis, narrow, pad, reshape, unsqueeze
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.scan import Combine, cumulate, delayed
from onnx2gpu.graph.sizes import Size, ceil_div, same
from onnx2gpu.graph.tensor import Tensor, apply, cast, equal, full, maximum, where

_CHUNK = 64
_LEAST_DECAY = -50.0
"""It leaves nothing of a state either, and keeps the digits of the running sum of decays."""


class Recurred(NamedTuple):
    output: Tensor
    """[..., tokens, value size]."""
    state: Tensor
    """After the last token."""
    states: Tensor
    """After each token: [..., tokens, key size, value size]."""


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, state: Tensor, decay: Tensor | None, beta: Tensor | None
) -> Recurred:
    """Operands other than the state are [..., tokens, size], with at least one token.

    Only `q` may have leading axes that the state has to broadcast to. `beta` has the size 1,
    and `decay` has that or the size of the keys.
    """
    tokens = k.shape[-2]
    length = 1 if tokens == 1 else _CHUNK
    count = 1 if tokens <= length else ceil_div(tokens, length)

    def chunked(x: Tensor) -> Tensor:
        """Tokens of zeros fill the last chunk, and leave the state as it is."""
        padded = x if length == 1 else pad(x, [0, 0], [count * length - tokens, 0])
        return reshape(padded, [*x.shape[:-2], count, length, x.shape[-1]])

    q, k, v = chunked(q), chunked(k), chunked(v)
    if decay is None:
        decayed = full((*k.shape[:-1], 1), 0, k.dtype)
    else:  # the logarithm of what is left of the chunk's first state, after each token
        decayed = cumulate(add, chunked(maximum(decay, _LEAST_DECAY)), -2)
    at_end = narrow(decayed, -2, length - 1, 1)
    kept = _transposed(apply("exp", at_end))
    written = _transposed(k * apply("exp", at_end - decayed))
    row, column = iota(length, INT32, trailing=1), iota(length, INT32)

    # The updates u are `v` less `erased` times the chunk's first state.
    erased = None
    if beta is not None:
        beta = chunked(beta)
        v, erased = beta * v, beta * k * apply("exp", decayed)
        if length > 1:
            solver = _unit_lower_inverse(beta * _similarities(k, k, decayed))
            v, erased = matmul(solver, v), matmul(solver, erased)
    first = unsqueeze(state, -3)
    if not same(count, 1):
        first = _first_states(first, kept, written, v, erased)
    u = v if erased is None else v - matmul(erased, first)

    within = matmul(where(column <= row, _similarities(q, k, decayed), 0), u)
    output = matmul(q * apply("exp", decayed), first) + within
    kept, last, written, last_u = (narrow(x, -3, count - 1, 1) for x in (kept, first, written, u))
    final = kept * last + matmul(written, last_u)

    keys = where(unsqueeze(column <= row, -1), unsqueeze(k, -3) * _decays_between(decayed), 0)
    states = matmul(_transposed(keys), unsqueeze(u, -3))
    states = states + unsqueeze(apply("exp", decayed), -1) * unsqueeze(first, -3)
    return Recurred(
        _joined(output, -2, tokens), reshape(final, state.shape), _joined(states, -3, tokens)
    )


def _transposed(x: Tensor) -> Tensor:
    return move_axis(x, -1, -2)


def _joined(x: Tensor, axis: int, tokens: Size) -> Tensor:
    """Undo the cut into chunks, whose tokens lie along an axis that counts from the end."""
    shape = *x.shape[: axis - 1], x.shape[axis - 1] * x.shape[axis], *x.shape[axis + 1 :]
    return narrow(reshape(x, shape), axis, 0, tokens)


def _decays_between(decayed: Tensor) -> Tensor:
    """[..., i, j, size]: what is left at token i of what token j wrote, and 1 where j is later."""
    length = decayed.shape[-2]
    is_earlier = iota(length, INT32, trailing=1) < iota(length, INT32, trailing=2)
    return apply("exp", where(is_earlier, unsqueeze(decayed, -2) - unsqueeze(decayed, -3), 0))


def _similarities(x: Tensor, k: Tensor, decayed: Tensor) -> Tensor:
    """[..., i, j]: row i of `x` times key j, as it has decayed by then."""
    decays = _decays_between(decayed)
    if decays.shape[-1] == 1:
        return matmul(x, _transposed(k)) * reshape(decays, decays.shape[:-1])
    sums = reduce("add", unsqueeze(x, -2) * unsqueeze(k, -3) * decays, [-1])
    return reshape(sums, sums.shape[:-1])


def _unit_lower_inverse(lower: Tensor) -> Tensor:
    """Invert the matrix with ones on its diagonal, `lower` below it and zeros above.

    Each step makes the inverted blocks on the diagonal twice as large. Summing powers of `lower`
    takes as many products, but cancels badly when keys are alike.
    """
    length = int(lower.shape[-1])
    row, column = iota(length, INT32, trailing=1), iota(length, INT32)

    def between_blocks(size: int) -> Tensor:
        return where(equal((row / size) ^ (column / size), 1) & (column < row), lower, 0)

    inverse = cast(equal(row, column), lower.dtype) - between_blocks(1)
    for step in range(1, (length - 1).bit_length()):
        inverse = inverse - matmul(matmul(inverse, between_blocks(2**step)), inverse)
    return inverse


def _first_states(
    initial: Tensor, kept: Tensor, written: Tensor, v: Tensor, erased: Tensor | None
) -> Tensor:
    """The state before each chunk. A chunk multiplies it by `factor` and adds a term."""
    factor = kept
    times: Combine = mul
    if erased is not None:
        size = written.shape[-2]
        is_diagonal = equal(iota(size, INT32, trailing=1), iota(size, INT32))
        factor, times = where(is_diagonal, kept, 0) - matmul(written, erased), matmul
    axis, count = initial.rank - 3, v.shape[-3]
    states = concat([initial, narrow(matmul(written, v), axis, 0, count - 1)], axis)
    factor, distance = delayed(factor, axis, 0), 1
    while distance < count:  # so a plan serves all counts up to a power of two
        states = states + times(factor, delayed(states, axis, 0, distance))
        factor = times(factor, delayed(factor, axis, 0, distance))
        distance *= 2
    return states
