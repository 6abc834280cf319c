"""A pytest plugin that runs tests under the Vulkan validation layers.

    pytest -p tests.validation [--gpu-assisted] TESTS

A test fails if the layers say anything during it. `run_pytest` does the same from a test.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from onnx2gpu_runtime.vulkan import software

ROOT = Path(__file__).parent.parent
_LOG = pytest.StashKey()


def library():
    return str(software.install(validation=True) / "lib" / "libVkLayer_khronos_validation.so")


def environment(folder, gpu_assisted=False):
    """The variables that turn the layers on, logging to `folder`/messages.txt.

    They check valid usage and synchronisation, or with `gpu_assisted` the shaders' accesses.
    """
    path = library()
    # The manifest names its library without a folder, which only the bundled loader searches.
    manifest = json.loads((software.layers() / "VkLayer_khronos_validation.json").read_text())
    manifest["layer"]["library_path"] = path
    (folder / "layer.json").write_text(json.dumps(manifest))
    (folder / "messages.txt").touch()
    settings = {"LOG_FILENAME": str(folder / "messages.txt"), "ENABLE_MESSAGE_LIMIT": "0"}
    if gpu_assisted:  # It warns about its own adjustments, so only errors count.
        settings |= {"GPUAV_ENABLE": "1", "GPUAV_SAFE_MODE": "1", "VALIDATE_CORE": "0"}
        settings |= {"REPORT_FLAGS": "error"}
        # On lavapipe, the code that the layers add can read through a null pointer. Most crashes
        # are in this part, which checks no bounds. A few shaders crash without it too.
        settings |= {"GPUAV_POST_PROCESS_DESCRIPTOR_INDEXING": "0"}
    else:
        settings |= {"VALIDATE_SYNC": "1", "SYNCVAL_SHADER_ACCESSES_HEURISTIC": "1"}
        settings |= {"REPORT_FLAGS": "error,warn"}
    return {
        "VK_LAYER_PATH": str(folder),
        "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
        **{f"VK_LAYER_{name}": value for name, value in settings.items()},
    }


def run_pytest(*arguments):
    """Run pytest with this plugin in a process of its own, as layers load only at the start."""
    command = [sys.executable, "-m", "pytest", "-q", "-p", "tests.validation", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def pytest_addoption(parser):
    parser.addoption(
        "--gpu-assisted", action="store_true", help="look for accesses outside their buffers"
    )


def pytest_load_initial_conftests():
    # The layers need their own C++ library, which must come before NumPy loads the system's.
    ctypes.CDLL(library())


def pytest_configure(config):
    ctypes.CDLL(library())  # A loader that cannot open them would go on without a word.
    holder = tempfile.TemporaryDirectory()
    config.add_cleanup(holder.cleanup)
    folder = Path(holder.name)
    os.environ.update(environment(folder, config.getoption("--gpu-assisted")))
    config.stash[_LOG] = (folder / "messages.txt").open(errors="replace")
    config.add_cleanup(config.stash[_LOG].close)


@pytest.fixture(autouse=True)
def _no_validation_messages(request):
    yield
    if messages := request.config.stash[_LOG].read():
        pytest.fail(f"the validation layers said:\n{messages}", pytrace=False)
