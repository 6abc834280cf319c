"""Times llama.cpp on a decoder of the same shapes. It needs `llama-bench` and `gguf`."""

import json
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.measuring import Row
from models import decoders


def write(path: Path, shape: decoders.Shape, weights: str) -> None:
    """Random weights as Q4_0, Q8_0 or F16, which take as many bytes as the ONNX model's."""
    import gguf

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(decoders.POSITIONS)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(decoders.EPSILON)
    writer.add_vocab_size(shape.vocabulary)
    writer.add_tokenizer_model("none")
    wide, narrow, inner = shape.width, shape.kv_heads * shape.head, shape.inner
    matrices = {"token_embd": (shape.vocabulary, wide), "output": (shape.vocabulary, wide)}
    writer.add_tensor("output_norm.weight", np.ones(wide, np.float32))
    for layer in range(shape.layers):
        sizes = {"attn_q": (wide, wide), "attn_k": (narrow, wide), "attn_v": (narrow, wide)}
        sizes |= {"attn_output": (wide, wide), "ffn_down": (wide, inner)}
        sizes |= {"ffn_gate": (inner, wide), "ffn_up": (inner, wide)}
        matrices |= {f"blk.{layer}.{name}": size for name, size in sizes.items()}
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(wide, np.float32))
    bits = decoders.BITS[weights]
    for name, (rows, columns) in matrices.items():
        if bits == 16:
            values, kind = decoders.halves(name, (rows, columns), columns**-0.5), None
        else:
            codes, scales = decoders.blocks(name, rows, columns, bits)
            values = np.concatenate([scales[..., None].view(np.uint8), codes], -1).reshape(rows, -1)
            kind = gguf.GGMLQuantizationType[f"Q{bits}_0"]
        writer.add_tensor(f"{name}.weight", values, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def rates(path: Path, prompt: int, steps: int, depths: Sequence[int]) -> Row:
    """Tokens a second: the better of flash attention on and off, for each figure."""
    options = f"-ngl 99 -fa 0,1 -p {prompt} -n {steps} -d {','.join(map(str, depths))} -r 3 -o json"
    printed = subprocess.check_output(["llama-bench", "-m", path, *options.split()])
    figures: Row = {}
    for row in json.loads(printed):
        if row["n_gen"] or not row["n_depth"]:
            key = f"decode@{row['n_depth']}" if row["n_gen"] else "prompt"
            figures[key] = max(figures.get(key, 0), *row["samples_ts"])
    return figures
