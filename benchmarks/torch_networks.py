"""Seeded networks from outside the zoo, and their export."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torchvision import models

from benchmarks.measuring import Feed
from models import zoo

_THREADS = 2
"""Several exports run side by side."""


class Encoder(nn.Module):
    """A BERT of the size of all-MiniLM-L6-v2."""

    def __init__(self) -> None:
        from transformers import BertConfig, BertModel  # Slow, and needed only here.

        super().__init__()
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        self.bert = BertModel(BertConfig(**sizes, num_attention_heads=12), add_pooling_layer=False)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        # BertModel's own handling of the mask reads it on the host, which a CUDA graph cannot.
        x = self.bert.embeddings(input_ids=ids, token_type_ids=torch.zeros_like(ids))
        bias = (1 - mask[:, None, None].to(x.dtype)) * -1e4
        return self.bert.encoder(x, attention_mask=bias)[0]


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x)["out"]


_VISION = zoo.ZOO | {
    "swin_t": (models.swin_t, zoo.IMAGE),
    "densenet121": (models.densenet121, zoo.IMAGE),
    "googlenet": (partial(models.googlenet, aux_logits=False, init_weights=False), zoo.IMAGE),
    "regnet_y_400mf": (models.regnet_y_400mf, zoo.IMAGE),
    "squeezenet1_1": (models.squeezenet1_1, zoo.IMAGE),
    "lraspp": (Segmenter, (3, 320, 320)),
}


def export_vision(name: str, path: Path) -> Feed:
    torch.set_num_threads(_THREADS)
    net, x = zoo.calibrated(*_VISION[name])
    torch.save(net, path.with_suffix(".pt"))
    zoo.export(net, x, path)
    return {"x": x.numpy()}


def export_encoder(feed: Feed, path: Path) -> None:
    torch.set_num_threads(_THREADS)
    torch.manual_seed(0)
    net = Encoder().eval()
    torch.save(net, path.with_suffix(".pt"))
    torch.onnx.export(
        net,
        tuple(map(torch.from_numpy, feed.values())),
        path,
        input_names=list(feed),
        output_names=["y"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in [*feed, "y"]},
        opset_version=17,
        dynamo=False,
    )
