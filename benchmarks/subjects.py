"""Models that no kernel was tuned on, as files. PyTorch is imported only to make one."""

import shutil
import warnings
from pathlib import Path

import numpy as np

from benchmarks.measuring import Array, Feed, oracle
from models import real_models

TRAINED = ("ppocr_det", "ppocr_rec", "ppocr_cls")
VISION = ("swin_t", "densenet121", "googlenet", "regnet_y_400mf", "squeezenet1_1", "lraspp")
NAMES = (*VISION, "encoder", *TRAINED)


def tokens(batch: int, length: int) -> Feed:
    """A feed for the encoder."""
    ids = np.random.default_rng(0).integers(0, 30_000, (batch, length))
    return {"ids": ids, "mask": np.ones_like(ids)}


def write(name: str, folder: Path) -> Path:
    """Write one of `NAMES` or of the zoo, and return the path of NAME.onnx.

    Beside it are a feed (.npz), the answer to that (.npy), and any PyTorch module (.pt).
    """
    warnings.simplefilter("ignore")
    path = folder / f"{name}.onnx"
    if name in TRAINED:
        shutil.copy(real_models.path(name), path)
        feed = real_models.feeds(name)[0]
    else:
        from benchmarks import torch_networks

        if name == "encoder":
            feed = tokens(1, 128)
            torch_networks.export_encoder(feed, path)
        else:
            feed = torch_networks.export_vision(name, path)
    np.savez(path.with_suffix(".npz"), **feed)
    np.save(path.with_suffix(".npy"), oracle(path, [feed])[0])
    return path


def read(path: Path) -> tuple[Feed, Array]:
    """The feed and the answer that `write` left."""
    return dict(np.load(path.with_suffix(".npz"))), np.load(path.with_suffix(".npy"))
