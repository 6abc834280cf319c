"""Export a causal language model with `torch.onnx.export(dynamo=True)`, with a key-value cache.

python -m models.dynamo_export MODEL FOLDER [float32 | float16]
"""

import sys
from pathlib import Path

import torch
import transformers


class WithFlatCache(torch.nn.Module):
    """Takes and returns the cache as plain tensors: each layer's keys, then its values."""

    def __init__(self, model: transformers.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self,
        tokens: torch.Tensor,
        mask: torch.Tensor,
        positions: torch.Tensor,
        past: list[torch.Tensor],
    ) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2], strict=True))
        logits = self.model(tokens, mask, positions, cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def main(name: str, folder: str, dtype: str = "float32") -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype))
    config = model.config
    parts = [f"{i}.{part}" for i in range(config.num_hidden_layers) for part in ("key", "value")]
    shape = 2, config.num_key_value_heads, 5, config.head_dim
    past = [torch.zeros(shape, dtype=model.dtype) for _ in parts]
    tokens, mask, positions = (torch.ones(2, length, dtype=torch.int64) for length in (3, 8, 3))
    rows, caches = (
        {0: torch.export.Dim.DYNAMIC, axis: torch.export.Dim.DYNAMIC} for axis in (1, 2)
    )
    Path(folder).mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        WithFlatCache(model).eval(),
        (tokens, mask, positions, past),
        Path(folder, "model.onnx"),
        input_names=["input_ids", "attention_mask", "position_ids"]
        + [f"past_key_values.{part}" for part in parts],
        output_names=["logits"] + [f"present.{part}" for part in parts],
        dynamic_shapes=(rows, rows, rows, [caches] * len(past)),
        dynamo=True,
    )
    model.generation_config.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
