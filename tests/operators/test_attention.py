import numpy as np

from tests.oracle import (
    Example,
    case,
    check,
    check_refused,
    configurations,
    const,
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


@configurations("fp32", "fp16")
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


def grouped(new, capacity, lengths, *operands, packed=False, **attributes):
    batch = len(lengths)
    tokens = [normal(batch, new, width) for width in ([128] if packed else [64, 32, 32])]
    # What lies in the cache beyond a sequence's end is unspecified, so it starts as zeros.
    filled = np.arange(capacity)[:, None] < np.reshape(lengths, (-1, 1, 1, 1)) - new
    past = np.random.default_rng(1).normal(size=(2, batch, 2, capacity, 16)).astype("f4") * filled
    return node(
        "com.microsoft.GroupQueryAttention",
        *[*tokens, None, None][:3],
        *past,
        ints(*lengths) - 1,
        ints(max(lengths)),
        *operands,
        num_heads=4,
        kv_num_heads=2,
        **{"outputs": 3} | attributes,
    )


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
    "projected": projected(ints(4, 2), width=40, qkv_hidden_sizes=[16, 16, 8]),
    "projected-left-padding": projected(ints(4, 3, 1, 0), None, normal(2, 2, 4, 4)),
    "projected-past": projected(padding(2, 7), normal(2, 2, 2, 3, 8), unidirectional=1, outputs=2),
    "rotary": rotary(normal(2, 3, 16), uniform(0, 20, 2, 3, dtype=np.int64), 4),
    "rotary-offset": rotary(normal(2, 2, 3, 8), np.int64([7]), 4, interleaved=1),
    "rotary-part": rotary(normal(2, 3, 16), np.int64([2]), 2, num_heads=2, rotary_embedding_dim=4),
    "grouped-prompt": grouped(5, 0, [5, 5], *angles(8), do_rotary=1),
    "grouped-step": grouped(1, 6, [7, 4], *angles(8), do_rotary=1, rotary_interleaved=1),
    "grouped-fixed-cache": grouped(3, 12, [8], packed=True, local_window_size=3, softcap=2.0),
    "grouped-sink": grouped(2, 3, [5], None, None, None, normal(1, 4, 2, 5), const(normal(4))),
    "grouped-smooth": grouped(2, 3, [5], smooth_softmax=1),
}


@table(CONTRIB)
def test_contrib(row):
    row.check()


def test_grouped_attention_normalises_each_head():
    gains = np.linspace(0.5, 2, 32, dtype=np.float32).reshape(2, 16)

    def normalised_beforehand(model, feeds):
        feeds = dict(feeds)
        for name, gain in zip(feeds, gains, strict=False):  # the query and the key
            heads = feeds[name].reshape(1, 2, -1, 16)
            heads = heads * gain / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6)
            feeds[name] = heads.reshape(1, 2, -1)
        return onnx_runtime(Example(grouped(2, 3, [5])).model, feeds)

    check(grouped(2, 3, [5], *[None] * 7, *map(const, gains)), oracle=normalised_beforehand)


def test_writing_past_the_end_of_a_cache_is_an_error():
    write = node("TensorScatter", normal(2, 6, 3), normal(2, 2, 3), np.int64([0, 5]))
    check_refused(write, "out of range", opset=24)


def test_refusals():
    heads = normal(1, 3, 2, 4), normal(1, 2, 2, 4), normal(1, 2, 2, 4)
    check_refused(node("Attention", *heads), "3 query heads cannot share 2", opset=23)
    check_refused(projected(do_rotary=1), "do_rotary is not supported")
