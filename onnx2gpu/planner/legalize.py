"""Gives nodes the form that a device has a kernel for."""

from collections.abc import Sequence
from functools import partial

from onnx2gpu.graph.attention import Attention
from onnx2gpu.graph.codes import CodeProduct
from onnx2gpu.graph.contraction import MatMul, MatVec, Packed, sum_of_products
from onnx2gpu.graph.dtypes import INT32, is_computed_in_float32
from onnx2gpu.graph.movement import Lookup, lookup, reshape, transpose
from onnx2gpu.graph.quantized import Dequantize
from onnx2gpu.graph.reduction import Reduce
from onnx2gpu.graph.rewrites.attention import fuse_attention
from onnx2gpu.graph.rewrites.codes import compute_on_codes
from onnx2gpu.graph.rewrites.masks import narrow_masks
from onnx2gpu.graph.rewrites.moments import by_channel, take_moments
from onnx2gpu.graph.rewrites.pools import pool_small_images
from onnx2gpu.graph.rewrites.rewriter import rewrite
from onnx2gpu.graph.scattering import checked
from onnx2gpu.graph.sizes import hint, product, same
from onnx2gpu.graph.tensor import Tensor, constant
from onnx2gpu.planner.fusion.epilogues import can_revisit_rows
from onnx2gpu.planner.kernels import attention, convolution, decode, fma_attention
from onnx2gpu.planner.mma import engine_for, fragments, integers
from onnx2gpu.planner.options import Options
from onnx2gpu_runtime.capabilities import Capabilities

MAX_MATVEC_ROWS = 8
MIN_MATVEC_WEIGHTS = 1 << 16
"""Smaller dense products are plain reductions, which fuse with the sums around them."""
SHORT_GROUP = 4096
"""The most elements in a group of channels that one workgroup normalises."""
MIN_BINDINGS = 32
"""For attention and for matrix-vector products, whose operands are never stored to save any."""
MAX_FOLDED_PRODUCTS_PER_CORE = 1 << 23
"""A larger product loses more in its epilogue, and in weights that no norm has prefetched, than
the norm's dispatch costs."""
_OTHER_BINDINGS = 3
"""Of a lookup: the data, the result and the status."""


def legalize(outputs: Sequence[Tensor], options: Options) -> list[Tensor]:
    fused = narrow_masks(fuse_attention(outputs, partial(_has_attention_kernel, options)))
    chosen = compute_on_codes(fused, partial(_has_integer_kernel, options))
    is_long = partial(_needs_moments, options.capabilities)
    normalized = take_moments(chosen, is_long, partial(_may_fold, options))
    return rewrite(pool_small_images(normalized), partial(_legal, options))


def _has_integer_kernel(options: Options, node: CodeProduct) -> bool:
    """One row would waste a tile, but a decoder's step must read the weights as its prompt does."""
    shares_weights = options.is_decoder and node.b.codes.is_fixed
    rows = node.shape[-2:-1] if node.b.codes.rank > 2 else node.shape[:-1]
    fills_tiles = node.geometry is not None or not same(product(rows), 1)
    return bool(integers.engine_of(options.capabilities)) and (fills_tiles or shares_weights)


def _needs_moments(capabilities: Capabilities, total: Reduce) -> bool:
    """One workgroup is soon too slow for a row of several channels, whose loads are gathers."""
    *_, group = by_channel(total.inputs[0], total.axes)
    row, is_group = hint(total.inputs[0].size) // hint(total.size), group > 1
    return (is_group and row > SHORT_GROUP) or not can_revisit_rows(total, capabilities)


def _may_fold(options: Options, node: MatMul, norm: Sequence[Tensor]) -> bool:
    """A decoder's steps normalise their own rows, and read the same weights as its prompts."""
    capabilities, origins = options.capabilities, [x.origin for x in (*norm, node)]
    return (
        not options.is_decoder
        and capabilities.max_bindings >= MIN_BINDINGS
        and all(options.in_half(x.dtype, origins) for x in (norm[0], node))
        and engine_for(node, True, capabilities).multiplies_halves
        and fragments.count(node) <= MAX_FOLDED_PRODUCTS_PER_CORE * options.target.cores
    )


def _has_attention_kernel(options: Options, scores: MatMul, result: MatMul, rounds: bool) -> bool:
    if options.capabilities.max_bindings < MIN_BINDINGS:
        return False
    if same(scores.shape[-2], 1):
        return not rounds and decode.fits(scores, result, options)
    fits = attention.fits(scores, result, rounds, options)
    if rounds:
        return fits and fma_attention.may_keep_keys_together(scores, options)
    return fits or fma_attention.pays(scores, result, options)


def _legal(options: Options, node: Tensor) -> Tensor:
    capabilities = options.capabilities
    match node:
        case Lookup() if len(node.inputs) - 1 + _OTHER_BINDINGS > capabilities.max_bindings:
            return _with_one_index(node)
        case MatMul(inputs=(a, b)) if _is_matvec(a, b, capabilities):
            return MatVec(_without_tiles(a), _without_tiles(b))
        case MatMul(inputs=(a, b), on_codes=False) if _is_unfit_for_tiles(a):
            return sum_of_products(a, b)
        case MatMul() if capabilities.max_bindings >= MIN_BINDINGS:
            replacement = convolution.with_halo(node, options)
            return node if replacement is None else replacement
        case Attention(inputs=(queries, keys, values, *rest)) if same(queries.shape[-2], 1):
            operands = (
                x.inputs[0] if isinstance(x, Packed) else x for x in (queries, keys, values)
            )
            return node.with_inputs([*operands, *rest])
        case Attention() if attention.runs(node, options):
            return attention.with_own_packing(node, options)
    return node


def _is_unfit_for_tiles(a: Tensor) -> bool:
    """One row or one term would waste a tile, and tiles hold no 64-bit values."""
    return same(a.shape[-2], 1) or same(a.shape[-1], 1) or a.dtype.itemsize == 8


def _is_matvec(a: Tensor, b: Tensor, capabilities: Capabilities) -> bool:
    if not (capabilities.subgroup_size and capabilities.max_bindings >= MIN_BINDINGS):
        return False
    if not all(isinstance(x, Packed) and x.rank == 2 and isinstance(x.size, int) for x in (a, b)):
        return False
    if not is_computed_in_float32(a.dtype):
        return False
    if isinstance(b.inputs[0], Dequantize):
        return a.shape[0] <= MAX_MATVEC_ROWS
    return a.shape[0] == 1 and b.is_fixed and b.size >= MIN_MATVEC_WEIGHTS


def _without_tiles(x: Tensor) -> Tensor:
    assert isinstance(x, Packed)
    return x.but(for_tiles=False)


def _with_one_index(node: Lookup) -> Tensor:
    x = node.inputs[0]
    followed = {axis: c for axis, c in enumerate(node.coordinates) if isinstance(c, int)}
    indexed = {axis: c for axis, c in enumerate(node.coordinates) if isinstance(c, Tensor)}
    offset = constant(0, INT32)
    for axis, index in indexed.items():
        offset = offset * x.shape[axis] + checked(index, x.shape[axis])
    rows = reshape(transpose(x, [*followed, *indexed]), [*(x.shape[a] for a in followed), -1])
    return lookup(rows, [*followed.values(), offset], node.shape)
