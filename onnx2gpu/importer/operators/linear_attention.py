"""Linear attention, and the convolution and gates that surround it in a gated DeltaNet."""

import math

from onnx2gpu.graph.dtypes import FLOAT32, is_float
from onnx2gpu.graph.movement import concat, move_axis, narrow, replaced, reshape, unsqueeze
from onnx2gpu.graph.reduction import reduce
from onnx2gpu.graph.sizes import Size, larger, product
from onnx2gpu.graph.tensor import Tensor, apply, cast, full
from onnx2gpu.importer.operators.activations import softplus, swish
from onnx2gpu.importer.operators.arguments import check_choice, check_least, check_rank, widened
from onnx2gpu.importer.operators.attention import join_heads, repeat_heads, split_heads
from onnx2gpu.importer.operators.convolution import conv
from onnx2gpu.importer.operators.delta_rule import Recurred, delta_rule
from onnx2gpu.importer.operators.normalization import rms_normalization
from onnx2gpu.importer.registry import operator
from onnx2gpu_runtime.errors import ModelError, UnsupportedError

_L2_EPSILON = 1e-12


def _attend_linearly(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Tensor | None,
    decay: Tensor | None,
    beta: Tensor | None,
    update_rule: str,
    scale: float,
) -> Recurred:
    """From and to [batch, heads, tokens, size], in float32. There is a state for each head of `v`.

    `decay` and `beta` are [batch, tokens, ...]. Neighbouring heads share what has fewer heads.
    """
    batch, heads, tokens, value_size = v.shape
    key_size = k.shape[3]
    shapes = [list(x.shape) for x in (q, k, v)]
    if any(x.shape[::2] != (batch, tokens) or not is_float(x.dtype) for x in (q, k, v)):
        raise ModelError(f"queries, keys and values of {shapes} are not floats of the same tokens")
    if q.shape[3] != key_size or not key_size or not heads:
        raise ModelError(f"the heads of queries, keys and values do not match: {shapes}")
    shape = batch, heads, key_size, value_size
    state = full(shape, 0, FLOAT32) if state is None else state
    if state.shape != shape:
        raise ModelError(f"a state of {list(state.shape)} is not {list(shape)}")
    # A gate that the rule has no use for is ignored.
    is_gated, is_delta = "gated" in update_rule, "delta" in update_rule
    decay = _gate("decay", decay, v, heads * key_size) if is_gated and decay is not None else None
    beta = _gate("beta", beta, v, 1) if is_delta and beta is not None else None

    output_heads = larger(q.shape[1], heads)
    if output_heads % heads:
        raise ModelError(f"{output_heads} query heads cannot share {heads} states")
    q = widened(repeat_heads(q, output_heads)) * (scale or 1 / math.sqrt(int(key_size)))
    output_shape = batch, output_heads, tokens, value_size
    states_shape = batch, heads, tokens, key_size, value_size
    if v.is_empty:
        return Recurred(full(output_shape, 0, FLOAT32), state, full(states_shape, 0, FLOAT32))
    # A new axis holds the queries that read one state.
    result = delta_rule(
        reshape(q, [batch, heads, output_heads // heads, tokens, key_size]),
        unsqueeze(widened(repeat_heads(k, heads)), 2),
        unsqueeze(widened(v), 2),
        unsqueeze(widened(state), 2),
        None if decay is None else unsqueeze(decay, 2),
        None if beta is None else unsqueeze(beta, 2),
    )
    return Recurred(*map(reshape, result, (output_shape, shape, states_shape)))


def _check_rule(update_rule: str, decay: Tensor | None, beta: Tensor | None) -> None:
    check_choice("update_rule", update_rule, ("linear", "gated", "delta", "gated_delta"))
    for part, name, gate in (("gated", "decay", decay), ("delta", "beta", beta)):
        if part in update_rule and gate is None:
            raise ModelError(f"the update_rule {update_rule!r} needs {name}")


def _gate(name: str, x: Tensor, v: Tensor, other_width: Size) -> Tensor:
    """Split into heads. A token has a number for each head, or else `other_width` in all."""
    batch, heads, tokens, _ = v.shape
    width = product(x.shape[2:])
    if x.shape[:2] != (batch, tokens) or width not in (heads, other_width):
        raise ModelError(f"a {name} of {list(x.shape)} does not fit values of {list(v.shape)}")
    return split_heads(widened(reshape(x, [batch, tokens, width])), 1 if width == 1 else int(heads))


@operator("LinearAttention", "com.microsoft.LinearAttention")
def linear_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    past_state: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    *,
    q_num_heads: int,
    kv_num_heads: int,
    v_num_heads: int = 0,
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,  # only a hint
    state_window: int = 0,
) -> tuple[Tensor, ...]:
    if state_window:
        raise UnsupportedError("state_window is not supported")
    _check_rule(update_rule, decay, beta)
    check_least(1, q_num_heads=q_num_heads, kv_num_heads=kv_num_heads)
    if any(x.rank != 3 for x in (query, key, value)):
        raise ModelError("query, key and value must be [batch, sequence, hidden]")
    q, v = split_heads(query, q_num_heads), split_heads(value, v_num_heads or kv_num_heads)
    # In com.microsoft's, kv_num_heads counts the values, and there may be fewer keys.
    k = split_heads(key, int(key.shape[2] // larger(q.shape[3], 1)))
    result = _attend_linearly(q, k, v, past_state, decay, beta, update_rule, scale)
    state_type = (query if past_state is None else past_state).dtype
    return (
        cast(join_heads(result.output), query.dtype),
        cast(result.state, state_type),
        cast(move_axis(result.states, 2, 1), state_type),
    )


@operator("com.microsoft.GatedDeltaNet")
def gated_delta_net(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    decay: Tensor | None = None,
    beta: Tensor | None = None,
    initial_state: Tensor | None = None,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    *capture_controls: Tensor | None,  # without state_update_capacity, there is nothing to capture
    update_rule: str = "gated_delta",
    scale: float = 0.0,
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    state_update_capacity: int = 0,
    chunk_size: int = 64,  # only a hint
) -> tuple[Tensor, ...]:
    """Heads are [batch, tokens, heads, size], whose first two axes may be one."""
    if cu_seqlens is not None or state_update_capacity:
        raise UnsupportedError("cu_seqlens and state_update_capacity are not supported")
    _check_rule(update_rule, decay, beta)
    check_choice("gate_activation", gate_activation, ("none", "softplus", "qwen", "sigmoid", "kda"))
    check_choice("beta_activation", beta_activation, ("none", "sigmoid"))
    if initial_state is not None and initial_state.rank != 4:
        raise ModelError(f"a state of {list(initial_state.shape)} does not have 4 axes")
    if key is None or value is None:
        query, key, value = _unpacked(query, initial_state)
    if value.rank == 4:
        leading = value.shape[:2]
    elif value.rank == 3 and initial_state is not None:
        leading = initial_state.shape[0], -1
    else:
        raise ModelError("the values must have 4 axes, or else 3 and an initial_state")

    def batched(x: Tensor) -> Tensor:
        return reshape(widened(x), [*leading, *x.shape[value.rank - 2 :]])

    if not query.rank == key.rank == value.rank:
        raise ModelError("query, key and value must have the same number of axes")
    q, k, v = (move_axis(batched(x), 2, 1) for x in (query, key, value))
    if qk_l2_norm:
        q, k = (x / apply("sqrt", reduce("add", x * x, [-1]) + _L2_EPSILON) for x in (q, k))
    if decay is not None:
        decay = _activated(batched(decay), a_log, dt_bias, gate_activation, gate_lower_bound)
    if beta is not None:
        beta = apply("sigmoid", batched(beta)) if beta_activation == "sigmoid" else batched(beta)
    state = None if initial_state is None else move_axis(initial_state, 3, 2)
    result = _attend_linearly(q, k, v, state, decay, beta, update_rule, scale)
    output = reshape(move_axis(result.output, 1, 2), value.shape)
    return cast(output, value.dtype), move_axis(result.state, 3, 2)


def _unpacked(packed: Tensor, state: Tensor | None) -> list[Tensor]:
    """Queries, keys and values lie side by side, and the state's shape tells their sizes."""
    if state is None or state.is_empty or packed.rank < 2:
        raise ModelError("a packed query needs an initial_state, and an axis of tokens")
    _, heads, value_size, key_size = state.shape
    rest = packed.shape[-1] - heads * value_size
    if rest < 1 or rest % (2 * key_size):
        raise ModelError(f"{list(packed.shape)} does not fit a state of {list(state.shape)}")
    parts = (0, rest // 2, key_size), (rest // 2, rest // 2, key_size)
    return [
        reshape(narrow(packed, -1, start, width), [*packed.shape[:-1], width // size, size])
        for start, width, size in (*parts, (rest, heads * value_size, value_size))
    ]


def _activated(
    decay: Tensor, a_log: Tensor | None, dt_bias: Tensor | None, activation: str, lower_bound: float
) -> Tensor:
    if activation == "none":
        return decay
    if a_log is None or dt_bias is None or decay.rank < 3:
        raise ModelError("gate_activation needs a_log, dt_bias and a decay for each head")
    by_head = [decay.shape[2], -1] if decay.rank == 4 else [decay.shape[2]]
    rate, biased = apply("exp", reshape(widened(a_log), by_head)), decay + reshape(dt_bias, by_head)
    if activation in ("softplus", "qwen"):
        return -rate * softplus(biased)
    return lower_bound * apply("sigmoid", rate * biased)


@operator("CausalConvWithState", "com.microsoft.CausalConvWithState")
def causal_conv_with_state(
    x: Tensor,
    weights: Tensor,
    bias: Tensor | None = None,
    past_state: Tensor | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: int = 1,
    state_window: int = 0,
) -> tuple[Tensor, Tensor]:
    """A depthwise convolution, whose state is the end of the input so far."""
    if ndim != 1 or state_window:
        raise UnsupportedError("state_window and an ndim other than 1 are not supported")
    check_choice("activation", activation, ("none", "silu", "swish"))
    check_least(1, dilation=dilation)
    check_rank(x, 3)
    if weights.rank != 3 or weights.shape[2] < 1:
        raise ModelError(f"cannot convolve with weights of {list(weights.shape)}")
    axis = 1 if channels_last else 2
    length, history = x.shape[axis], (weights.shape[2] - 1) * dilation
    shape = replaced(x.shape, axis, history)
    past_state = full(shape, 0, x.dtype) if past_state is None else past_state
    if past_state.shape != shape:
        raise ModelError(f"a state of {list(past_state.shape)} is not {list(shape)}")
    whole = concat([past_state, x], axis)
    present_state = narrow(whole, axis, length, history)
    if x.is_empty:
        return x, present_state
    if channels_last:
        whole = move_axis(reshape(whole, [*whole.shape[:2], -1]), 1, 2)
    y = conv(whole, weights, bias, dilations=[dilation], group=int(whole.shape[1]))
    y = y if activation == "none" else swish(y)
    return reshape(move_axis(y, 2, axis), x.shape), present_state


@operator("com.microsoft.LinearAttentionGate")
def linear_attention_gate(
    a: Tensor, dt_bias: Tensor, decay_scale: Tensor, b: Tensor | None = None
) -> tuple[Tensor, ...]:
    decay = cast(decay_scale * softplus(widened(a) + dt_bias), a.dtype)
    return (decay,) if b is None else (decay, apply("sigmoid", b))


@operator("com.microsoft.GatedRMSNorm")
def gated_rms_norm(
    x: Tensor, scale: Tensor, gate: Tensor, *, activation: str = "silu", epsilon: float = 1e-5
) -> Tensor:
    """Each run of as many elements as `scale` has is normalised by itself."""
    check_choice("activation", activation, ("silu", "swish", "sigmoid"))
    check_rank(x, 1)
    if scale.rank != 1 or scale.is_empty or x.shape[-1] % scale.size or gate.shape != x.shape:
        shapes = f"a scale of {list(scale.shape)} and a gate of {list(gate.shape)}"
        raise ModelError(f"{shapes} do not fit {list(x.shape)}")
    shape = *x.shape[:-1], x.shape[-1] // scale.size, scale.size
    normal = rms_normalization(reshape(x, shape), widened(scale), epsilon=epsilon)
    gate = widened(reshape(gate, shape))
    gated = normal * (apply("sigmoid", gate) if activation == "sigmoid" else swish(gate))
    return reshape(cast(gated, x.dtype), x.shape)


@operator("com.microsoft.GatedAdd")
def gated_add(x: Tensor, y: Tensor, gate: Tensor, gate_weight: Tensor | None = None) -> Tensor:
    if gate_weight is not None:
        raise UnsupportedError("gate_weight is not supported")
    return x + y * gate
