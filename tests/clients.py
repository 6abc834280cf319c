"""Calls a function that uses ONNX Runtime in a process of its own, with or without onnx2gpu."""

import inspect
import logging
import os
import pickle
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import onnx2gpu

_PREFIXES = {"plain": [], "stand-in": [], "provider": ["-m", "onnx2gpu", "exec"]}


def call(way, function, *arguments):
    """The result, how many calls of a `Session` it took, and what was left to ONNX Runtime."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "call")).write_bytes(pickle.dumps((function, arguments)))
        command = [sys.executable, *_PREFIXES[way], "-m", __name__, way, path]
        command.append(Path(inspect.getfile(function)).parent)  # pytest imports a test from there.
        subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
        return pickle.loads(path.read_bytes())


def on_both(way, function, *arguments):
    """The results on onnx2gpu, which must have run every node, and on ONNX Runtime's CPU."""
    ours, calls, refusals = call(way, function, *arguments)
    assert calls and not refusals
    theirs, calls, _ = call("plain", function, *arguments)
    assert not calls
    return ours, theirs


def _serve(way, path):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if way == "stand-in":
        onnx2gpu.ort.install()
    function, arguments = pickle.loads(path.read_bytes())
    messages, logger = [], logging.getLogger("onnx2gpu")
    logger.setLevel(logging.INFO)
    logger.addFilter(lambda record: messages.append(record.getMessage()) or True)
    run = onnx2gpu.Session.run
    with mock.patch.object(onnx2gpu.Session, "run", autospec=True, side_effect=run) as counted:
        result = function(*arguments)
    print(*messages, sep="\n")
    refusals = [message for message in messages if message.startswith("Left to")]
    path.write_bytes(pickle.dumps((result, counted.call_count, refusals)))


if __name__ == "__main__":
    sys.path.append(sys.argv[3])
    _serve(sys.argv[1], Path(sys.argv[2]))
