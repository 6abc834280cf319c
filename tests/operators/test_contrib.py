import numpy as np

from tests.oracle import check_refused, const, node, normal, table, uniform


def contrib(name, *operands, **attributes):
    return node(f"com.microsoft.{name}", *operands, **attributes)


def vector():
    return const(normal(12))


def conv(*operands, **attributes):
    filters = const(normal(12, 3, 3, 3, scale=0.3))
    return contrib("FusedConv", normal(1, 3, 6, 6), filters, vector(), *operands, **attributes)


def ids(count, *shape):
    return uniform(0, count, *shape, dtype=np.int32)


def embedding(segments, *operands, **attributes):
    return contrib(
        "EmbedLayerNormalization",
        ids(30, 2, 5),
        ids(2, 2, 5) if segments else None,
        const(normal(30, 12)),
        const(normal(9, 12)),
        const(normal(2, 12)) if segments else None,
        *(vector(), vector(), *operands),
        **attributes,
    )


skipped = contrib(
    "SkipSimplifiedLayerNormalization", normal(2, 3, 12), normal(2, 3, 12), vector(), outputs=4
)

FUSED = {
    "gelu": contrib("Gelu", normal(3, 12)),
    "bias-gelu": contrib("BiasGelu", normal(3, 12), vector()),
    "fast-gelu": contrib("FastGelu", normal(3, 12), vector()),
    "quick-gelu": contrib("QuickGelu", normal(3, 12)),
    "conv-residual": conv(normal(1, 12, 4, 4), activation="Relu"),
    "conv-clip": conv(activation="Clip", activation_params=[-0.5, 1.0], pads=[1, 1, 1, 1]),
    "conv-hard-sigmoid": conv(activation="HardSigmoid", activation_params=[0.3, 0.4]),
    "gemm": contrib(
        "FusedGemm",
        *(normal(4, 7), const(normal(12, 7)), vector()),
        transB=1,
        activation="LeakyRelu",
        activation_alpha=0.2,
    ),
    "matmul": contrib("FusedMatMul", normal(2, 5, 3), normal(4, 5), transA=1, transB=1, alpha=0.5),
    "matmul-batch-inside": contrib(
        "FusedMatMul",
        normal(4, 2, 3, 5),
        normal(6, 2, 3, 5),
        transBatchA=1,
        transBatchB=1,
        transB=1,
    ),
    "simplified-norm": node("SimplifiedLayerNormalization", normal(2, 3, 12), vector(), outputs=2),
    "skip-norm": contrib(
        "SkipLayerNormalization", normal(2, 3, 12), normal(3, 12), vector(), vector(), vector()
    ),
    "skip-simplified-norm": node("Add", skipped[0], skipped[3]),
    "embedding": embedding(True, np.int32([[1, 1, 1, 1, 1], [1, 1, 0, 0, 0]]), outputs=3),
    "embedding-positions": embedding(False, None, ids(9, 1, 5), outputs=2),
}


@table(FUSED)
def test_fused(row):
    row.check()


def test_an_unknown_activation_is_refused():
    check_refused(conv(activation="Shape"), "activation is 'Shape'")
