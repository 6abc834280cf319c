"""Runs the examples: `python` blocks, and the lines of `console` blocks that start with "$"."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import platformdirs
import pytest
from click.testing import CliRunner

from onnx2gpu.cli import main

ROOT = Path(__file__).parent.parent
PAGES = ["README.md", "docs/cli.md", "docs/python.md", "docs/onnxruntime.md", "docs/stand-in.md"]


@pytest.fixture(autouse=True)
def _example_files(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    for name in ("example.onnx", "example_input.npy"):
        shutil.copy(ROOT / "models" / name, tmp_path / "models")
    monkeypatch.chdir(tmp_path)


def blocks(page, language):
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_python(sources, **variables):
    command = [sys.executable, "-c", "\n".join(sources)]
    environment = os.environ | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("page", PAGES)
def test_examples(page):
    commands = re.findall(r"^\$ onnx2gpu (.*)", "".join(blocks(page, "console")), re.MULTILINE)
    sources = [source for source in blocks(page, "python") if "import ray" not in source]
    assert commands or sources
    for command in commands:
        result = CliRunner().invoke(main, shlex.split(command), catch_exceptions=False)
        assert result.exit_code == 0, result.output
    if sources:
        run_python(sources)


@pytest.mark.slow
def test_ray_example_with_two_actors(tmp_path):
    # Without this file, Ray asks the clouds' metadata services where it is running.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    start = (
        "import ray; ray.init('local', num_cpus=3, num_gpus=0, include_dashboard=False,"
        " object_store_memory=200 << 20)"
    )
    run_python(
        [start, *blocks("docs/python.md", "python")],
        HOME=str(tmp_path),
        XDG_CACHE_HOME=str(platformdirs.user_cache_path()),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # On any system, this keeps Ray on loopback.
    )


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]
