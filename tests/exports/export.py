"""Write the models in this folder, with both of PyTorch's exporters.

    pip install torch onnxscript transformers && python tests/exports/export.py

Their weights are random. The names of open axes are those that tests/test_exports.py fills in.
"""

from pathlib import Path

import onnx
import torch
import transformers
from torch import nn

FOLDER = Path(__file__).parent
VOCABULARY, WIDTH, LAYERS, KEY_HEADS, HEAD_WIDTH = 48, 16, 2, 2, 4


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Hardswish())
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.GroupNorm(2, 8))
        self.head = nn.Linear(8, 5)

    def forward(self, image):
        x = self.stem(image)
        left, right = (x + self.block(x)).chunk(2, dim=1)
        mask = nn.functional.interpolate(left * right.sigmoid(), image.shape[2:], mode="bilinear")
        return self.head(nn.functional.adaptive_avg_pool2d(x, 1).flatten(1)).softmax(1), mask


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        config = transformers.BertConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            num_hidden_layers=1,
            num_attention_heads=2,
            intermediate_size=24,
            max_position_embeddings=64,
            initializer_range=0.3,
        )
        self.model = transformers.BertModel(config)

    def forward(self, tokens, mask):
        return self.model(tokens, mask, return_dict=False)


class Decoder(nn.Module):
    """Takes and returns the keys and values of each layer."""

    def __init__(self):
        super().__init__()
        config = transformers.LlamaConfig(
            vocab_size=VOCABULARY,
            hidden_size=WIDTH,
            num_hidden_layers=LAYERS,
            num_attention_heads=WIDTH // HEAD_WIDTH,
            num_key_value_heads=KEY_HEADS,
            intermediate_size=24,
            initializer_range=0.3,
        )
        self.model = transformers.LlamaForCausalLM(config)

    def forward(self, tokens, key0, value0, key1, value1):
        cache = transformers.DynamicCache()
        cache.update(key0, value0, 0)
        cache.update(key1, value1, 1)
        length, past = tokens.shape[1], key0.shape[2]
        positions = torch.arange(length) + past
        is_future = torch.arange(past + length) > positions[:, None]
        mask = torch.where(is_future, torch.finfo(torch.float32).min, 0.0)[None, None]
        logits = self.model(tokens, mask, positions[None], cache).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 8, num_layers=2, bidirectional=True, batch_first=True)

    def forward(self, x):
        y, (hidden, cell) = self.lstm(x)
        return y, hidden, cell


class ScriptedLoop(nn.Module):
    """Appends to a list, branches on data and may stop early."""

    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(6, 6)

    def forward(self, x):
        state, states = torch.zeros_like(x[:, 0]), []
        for step in range(x.size(1)):
            state = torch.tanh(self.cell(state) + x[:, step])
            if state.sum() > 0:
                state = state * 0.5
            states.append(state)
        while state.abs().max() > 0.1:
            state = state * 0.7
        return torch.stack(states, dim=1), state


class Branching(nn.Module):
    def forward(self, x):
        y = torch.cond(x.sum() > 0, lambda x: x.sin() * 2, lambda x: x.cos() - 1, (x,))
        return y, y[y > 0]


def export(name, module, inputs, exporters=("torchscript", "dynamo")):
    """`inputs` has an example of each input, and the names of its open axes."""
    examples = tuple(example for example, _ in inputs.values())
    axes = {key: open_axes for key, (_, open_axes) in inputs.items()}
    for exporter in exporters:
        path, dynamo = FOLDER / f"{name}.{exporter}.onnx", exporter == "dynamo"
        shapes = {"dynamic_shapes": tuple(axes.values())} if dynamo else {"dynamic_axes": axes}
        options = {"input_names": list(inputs), "dynamo": dynamo, "external_data": False}
        torch.onnx.export(module.eval(), examples, path, verbose=False, **options, **shapes)
        model = onnx.load(path)
        strip_sources(model.graph)
        onnx.save(model, path)


def strip_sources(graph):
    """Stack traces are most of a file, and hold the paths of whoever exported it."""
    for item in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            strip_sources(attribute.g)


def main():
    torch.manual_seed(0)
    rows = {0: "batch", 1: "length"}
    tokens = torch.randint(VOCABULARY, (2, 5)), rows
    steps = torch.randn(2, 5, 6), rows
    image = torch.randn(2, 3, 12, 14), {0: "batch", 2: "height", 3: "width"}
    cache = {
        f"{kind}{layer}": (torch.randn(2, KEY_HEADS, 3, HEAD_WIDTH), {0: "batch", 2: "past"})
        for layer in range(LAYERS)
        for kind in ("key", "value")
    }
    export("vision", Vision(), {"image": image})
    export("encoder", Encoder(), {"tokens": tokens, "mask": (torch.ones(2, 5).long(), rows)})
    export("decoder", Decoder(), {"tokens": tokens, **cache})
    export("lstm", Recurrent(), {"x": steps})
    export("loop", torch.jit.script(ScriptedLoop()), {"x": steps}, ["torchscript"])
    export("branch", Branching(), {"x": steps}, ["dynamo"])


if __name__ == "__main__":
    main()
