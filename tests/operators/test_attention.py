import numpy as np
import pytest

from tests.oracle import (
    Example,
    case,
    check,
    check_refused,
    configurations,
    const,
    fuses_attention,
    node,
    normal,
    onnx_runtime,
    reference,
    table,
    uniform,
)

GROWING = [{"new": 5, "past": 0}, {"new": 1, "past": 5}, {"new": 3, "past": 6}]


def ints(*values):
    return np.array(values, np.int32)


def padding(*shape):
    mask = np.random.default_rng(0).integers(0, 2, shape, np.int32)
    mask[..., 0] = 1
    return mask


def angles(pairs):
    return const(uniform(-1, 1, 20, pairs)), const(uniform(-1, 1, 20, pairs))


@configurations("fp32", slow=["fp16", "limbs"])
def test_a_cache_that_starts_empty(precision):
    new = [normal(2, "new", width) for width in (64, 32, 32)]
    past = [normal(2, 2, "past", 16) for _ in range(2)]
    heads = {"q_num_heads": 4, "kv_num_heads": 2}
    result = node("Attention", *new, None, *past, is_causal=1, outputs=3, **heads)
    check(result, opset=23, sizes=GROWING, oracle=reference, precision=precision)


def multi_head(*operands, **attributes):
    tokens = normal(2, 3, 16), normal(2, 5, 16), normal(2, 5, 8)
    return node("com.microsoft.MultiHeadAttention", *tokens, *operands, num_heads=2, **attributes)


def projected(*operands, width=48, **attributes):
    inputs = normal(2, 4, 12), const(normal(12, width, scale=0.3)), const(normal(width))
    return node("com.microsoft.Attention", *inputs, *operands, num_heads=2, **attributes)


def rotary(x, positions, pairs, **attributes):
    return node("com.microsoft.RotaryEmbedding", x, positions, *angles(pairs), **attributes)


def shared_buffer(used, *operands, new=1, beams=None, unused=0.0):
    buffers = cache(4, 8, [used] * 4, unused), cache(4, 8, [used] * 4, unused, seed=2)
    return node(
        "com.microsoft.MultiHeadAttention",
        *(normal(4, new, 32) for _ in range(3)),
        *[*operands, None, None, None][:3],
        *buffers,
        ints(used),
        None if beams is None else uniform(0, beams, 4 // beams, beams, 8, dtype=np.int32),
        num_heads=2,
        unidirectional=1,
        outputs=3,
    )


def cache(batch, capacity, filled, unused, seed=1):
    """Two heads of 16, which hold `unused` after the first `filled` entries of each sequence."""
    entries = np.random.default_rng(seed).normal(size=(batch, 2, capacity, 16)).astype("f4")
    is_filled = np.arange(capacity)[:, None] < np.reshape(filled, (-1, 1, 1, 1))
    return np.where(is_filled, entries, np.float32(unused))


def grouped(new, capacity, lengths, *operands, packed=False, keys=None, past=None, **attributes):
    batch, keys = len(lengths), new if keys is None else keys
    tokens = [normal(batch, new, 64), normal(batch, keys, 32), normal(batch, keys, 32)]
    filled = np.subtract(lengths, keys)
    return node(
        "com.microsoft.GroupQueryAttention",
        *([normal(batch, new, 128), None, None] if packed else tokens),
        *(
            past
            or [cache(batch, capacity, filled, np.nan), cache(batch, capacity, filled, np.inf, 2)]
        ),
        ints(*lengths) - 1,
        ints(max(lengths)),
        *operands,
        num_heads=4,
        kv_num_heads=2,
        **{"outputs": 3} | attributes,
    )


def quantised(new, capacity, lengths, bits, scales, **options):
    shape = len(lengths), 2, capacity, 2 * bits
    low, dtype = (-128, np.int8) if bits == 8 else (0, np.uint8)
    kind = "PER_CHANNEL" if scales[1:] else "PER_TENSOR"
    return grouped(
        *(new, capacity, lengths, *[None] * 5),
        *(const(uniform(2.0**-bits, 2.0 ** (2 - bits), *scales)) for _ in range(2)),
        past=[uniform(low, low + 256, *shape, dtype=dtype) for _ in range(2)],
        k_quant_type=kind,
        v_quant_type=kind,
        kv_cache_bit_width=bits,
        **options,
    )


def multimodal(x, **attributes):
    positions = uniform(0, 20, 3, 2, 3, dtype=np.int64)
    return node("com.microsoft.MRotaryEmbedding", x, positions, *angles(8), **attributes)


CONTRIB = {
    "bias-and-mask": multi_head(const(normal(40)), padding(2, 5), normal(1, 2, 3, 5), scale=0.2),
    "lengths": multi_head(None, ints(5, 2)),
    "mask-for-each-query": multi_head(None, padding(2, 3, 5), mask_filter_value=-2.0),
    "heads-apart": node(
        "com.microsoft.MultiHeadAttention",
        *(normal(2, 3, 16), normal(2, 2, 5, 8), normal(2, 2, 5, 8), const(normal(48))),
        num_heads=2,
    ),
    "past": case(
        node(
            "com.microsoft.MultiHeadAttention",
            *(normal(2, "new", 16) for _ in range(3)),
            *(None, None, None, normal(2, 2, "past", 8), normal(2, 2, "past", 8)),
            num_heads=2,
            unidirectional=1,
            outputs=3,
        ),
        sizes=GROWING,
    ),
    "lengths-lightly-masked": multi_head(None, ints(5, 2), mask_filter_value=-2.0),
    "one-causal-query": node(
        "com.microsoft.MultiHeadAttention",
        *(normal(2, 1, 16), normal(2, 5, 16), normal(2, 5, 16)),
        num_heads=2,
        unidirectional=1,
    ),
    "shared-buffer": shared_buffer(3, const(normal(96)), beams=1, unused=np.nan),
    "shared-buffer-prompt": shared_buffer(0, new=3, unused=np.nan),
    "shared-buffer-chunk": shared_buffer(3, new=2, unused=np.nan),
    "beams": shared_buffer(5, None, padding(4, 6), normal(1, 2, 1, 6), beams=2, unused=np.inf),
    "projected-mask-of-one-key": projected(ints([1], [0])),
    "projected": projected(ints(4, 2), width=40, qkv_hidden_sizes=[16, 16, 8]),
    "projected-left-padding": projected(ints(4, 3, 1, 0), None, normal(2, 2, 4, 4)),
    "projected-past": projected(padding(2, 7), normal(2, 2, 2, 3, 8), unidirectional=1, outputs=2),
    "rotary": rotary(normal(2, 3, 16), uniform(0, 20, 2, 3, dtype=np.int64), 4),
    "rotary-offset": rotary(normal(2, 2, 3, 8), np.int64([7]), 4, interleaved=1),
    "rotary-part": rotary(normal(2, 3, 16), np.int64([2]), 2, num_heads=2, rotary_embedding_dim=4),
    "multimodal": multimodal(normal(2, 3, 32), mrope_section=[2, 3, 3], num_heads=2),
    "multimodal-in-turns": multimodal(
        normal(2, 3, 48),
        mrope_section=[5, 2, 1],
        mrope_layout=1,
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=16,
    ),
    "grouped-prompt": grouped(5, 0, [5, 5], *angles(8), do_rotary=1),
    "grouped-step": grouped(1, 6, [7, 4], *angles(8), do_rotary=1, rotary_interleaved=1),
    "grouped-fixed-cache": grouped(3, 12, [8], packed=True, local_window_size=3, softcap=2.0),
    "grouped-sink": grouped(2, 3, [5], None, None, None, normal(1, 4, 2, 5), const(normal(4))),
    "grouped-smooth": grouped(2, 3, [5], smooth_softmax=1),
    "grouped-padded-prompt": grouped(5, 6, [5, 2], local_window_size=2),
    "grouped-not-causal": grouped(2, 7, [5], causal=0),
    "grouped-first-positions": grouped(
        3, 0, [3, 3], *angles(8), np.int64([[2, 2, 3], [7, 1, 9]]), do_rotary=1
    ),
    "grouped-later-positions": grouped(2, 3, [5], *angles(8), np.int64([[7, 2]]), do_rotary=1),
    "borrowed-step": grouped(1, 9, [7, 4], *angles(8), keys=0, do_rotary=1),
    "borrowed-prompt": grouped(4, 4, [4, 3], *angles(8), keys=0, do_rotary=1, local_window_size=2),
    "int8-prompt": quantised(3, 0, [3, 3], 8, (1,)),
    "int8-step": quantised(1, 8, [6, 3], 8, (1, 2, 1, 16)),
    "int4-chunk": quantised(2, 3, [5], 4, (1, 2, 1, 16), packed=True),
    "int4-borrowed": quantised(1, 6, [5], 4, (1,), keys=0),
}


@table(CONTRIB)
def test_contrib(row):
    row.check()


@configurations("no-matrices", slow=["fp16"])
@pytest.mark.parametrize(("new", "lengths"), [(1, [20, 3]), (12, [30])])
def test_unused_slots_may_hold_anything(precision, new, lengths):
    check(grouped(new, 40, lengths), precision=precision)


def without_rubbish(model, feeds):
    """ONNX Runtime multiplies unused values by 0, which does not hide them."""
    return onnx_runtime(model, {k: np.nan_to_num(x, posinf=0) for k, x in feeds.items()})


def with_valid_lengths(operator, queries, *operands, **attributes):
    k, v = cache(2, 20, [13, 5], np.inf), cache(2, 20, [13, 5], np.nan, seed=2)
    return case(node(operator, queries, k, v, *operands, **attributes), opset=24)


VALID_LENGTHS = {
    "onnx": with_valid_lengths(
        "Attention", normal(2, 4, 3, 16), None, None, None, np.int64([13, 5]), is_causal=1
    ),
    "onnx-step": with_valid_lengths(
        "Attention", normal(2, 2, 1, 16), normal(1, 20), None, None, np.int64([13, 5]), softcap=2.0
    ),
    "multi-head": with_valid_lengths(
        "com.microsoft.MultiHeadAttention", normal(2, 3, 32), None, ints(13, 5), num_heads=2
    ),
}


@configurations("fp32", slow=["fp16"])
@table(VALID_LENGTHS)
def test_keys_after_a_valid_length_may_hold_anything(precision, row):
    row.check(oracle=without_rubbish, precision=precision)


def test_a_prompts_padding_may_hold_anything():
    k, v = (cache(2, 4, [4, 2], np.nan, seed).swapaxes(1, 2).reshape(2, 4, 32) for seed in (1, 2))
    operands = normal(2, 4, 64), k, v, None, None, ints(3, 1), ints(4)
    heads = {"num_heads": 4, "kv_num_heads": 2}
    check(node("com.microsoft.GroupQueryAttention", *operands, outputs=3, **heads)[0])


def test_right_padded_chunks():
    past = [cache(2, 9, [4, 1], np.nan, seed) for seed in (1, 2)]
    chunk = grouped(3, 9, [6, 3], *angles(8), *[None] * 7, ints(2, 2), past=past, do_rotary=1)
    check(node("Slice", chunk, [0], [2], [1]))  # the padding's results are unspecified


@pytest.mark.skipif(not fuses_attention(), reason="needs matrix units")
def test_grouped_attention_reaches_the_fused_kernel():
    prompt = grouped(12, 40, [18], *angles(8), do_rotary=1, packed=True)
    session = check(prompt, precision="fp16")
    kernels = [d.kernel for d in session.profile(Example(prompt).feeds(), repeats=0).dispatches]
    assert kernels[-1] == "attention"
    assert len(kernels) <= 5


def test_grouped_attention_normalises_each_head():
    gains = np.linspace(0.5, 2, 32, dtype=np.float32).reshape(2, 16)
    tables = [const(f(np.arange(40, dtype=np.float32).reshape(5, 8))) for f in (np.cos, np.sin)]

    def normalised_beforehand(model, feeds):
        feeds = dict(feeds)
        for name, gain, epsilon in zip(feeds, gains, (0.1, 0.5), strict=False):  # query and key
            heads = feeds[name].reshape(1, 2, -1, 16)
            heads = heads * gain / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon)
            feeds[name] = heads.reshape(1, 2, -1)
        return onnx_runtime(Example(grouped(2, 3, [5], *tables, do_rotary=1)).model, feeds)

    options = {"do_rotary": 1, "qk_norm_epsilon": 0.1, "k_norm_epsilon": 0.5}
    normalising = grouped(2, 3, [5], *tables, *[None] * 5, *map(const, gains), **options)
    check(normalising, oracle=normalised_beforehand)


def test_writing_past_the_end_of_a_cache_is_an_error():
    write = node("TensorScatter", normal(2, 6, 3), normal(2, 2, 3), np.int64([0, 5]))
    check_refused(write, "out of range", opset=24)


REFUSED = {
    "3 query heads cannot share 2": node(
        "Attention", normal(1, 3, 2, 4), normal(1, 2, 2, 4), normal(1, 2, 2, 4)
    ),
    "do_rotary": projected(do_rotary=1),
    "more keys than queries": multi_head(unidirectional=1),
    "a past without present": multi_head(*[None] * 3, normal(2, 2, 1, 8), normal(2, 2, 1, 4)),
    "leaves no room": shared_buffer(8),
    "a bias for each beam": shared_buffer(2, None, None, normal(4, 2, 1, 3), beams=2),
    "wider than half": rotary(
        normal(2, 3, 16), np.int64([2]), 4, num_heads=2, rotary_embedding_dim=4
    ),
    "cannot turn 8 elements": rotary(normal(2, 3, 16), np.int64([2]), 2, num_heads=2),
    "local_window_size": grouped(2, 3, [5], local_window_size=0),
    "3 new keys for 2 queries": grouped(2, 3, [6], keys=3),
    "total_sequence_length of 9": grouped(2, 3, [9]),
    "out of range": grouped(1, 3, [4, 0]),
    "must be given together": grouped(2, 3, [5], *[None] * 7, normal(16)),
    "needs k_scale": grouped(2, 3, [5], k_quant_type="PER_TENSOR", kv_cache_bit_width=8),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(message):
    check_refused(REFUSED[message], message, opset=23)
