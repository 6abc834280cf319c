"""Imports go one way, between the layers of docs/architecture.md and between modules."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FILES = {
    ".".join(path.relative_to(folder.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for folder in (ROOT / "onnx2gpu", ROOT / "runtime/onnx2gpu_runtime")
    for path in folder.rglob("*.py")
}
PLAIN_DATA = [f"onnx2gpu_runtime.{name}" for name in ("capabilities", "errors", "plan")]
RUNTIME_BASE = [*PLAIN_DATA, "onnx2gpu_runtime.cache", "onnx2gpu_runtime.threads"]
BOTTOM = [*PLAIN_DATA, "onnx2gpu_runtime.threads", "onnx2gpu.files", "onnx2gpu.limits"]
PLANNER = [*BOTTOM, "onnx2gpu.graph", "onnx2gpu.targets", "onnx2gpu.planner"]
COMPILER = [*PLANNER, "onnx2gpu.codegen", "onnx2gpu.compiler"]
MAY_IMPORT = {
    "onnx2gpu_runtime": [],
    "onnx2gpu_runtime.vulkan": RUNTIME_BASE,
    "onnx2gpu_runtime.memory": [*RUNTIME_BASE, "onnx2gpu_runtime.vulkan"],
    "onnx2gpu_runtime.devices": [
        *RUNTIME_BASE,
        "onnx2gpu_runtime.vulkan",
        "onnx2gpu_runtime.memory",
    ],
    "onnx2gpu.files": PLAIN_DATA,
    "onnx2gpu.limits": PLAIN_DATA,
    "onnx2gpu.model": BOTTOM,
    "onnx2gpu.graph": BOTTOM,
    "onnx2gpu.importer": [*BOTTOM, "onnx2gpu.graph", "onnx2gpu.model"],
    "onnx2gpu.targets": BOTTOM,
    "onnx2gpu.planner": PLANNER,
    "onnx2gpu.codegen": [*PLANNER, "onnx2gpu_runtime.cache"],
    "onnx2gpu.compiler": COMPILER,
    "onnx2gpu.execution": [*COMPILER, "onnx2gpu.importer", "onnx2gpu.model", "onnx2gpu_runtime"],
}
LIBRARY_USERS = {
    "onnx": [
        *("onnx2gpu.importer.reader", "onnx2gpu.backend", "onnx2gpu.cli"),
        *("onnx2gpu.conversion", "onnx2gpu.provider"),
    ],
    "ctypes": ["onnx2gpu_runtime", "onnx2gpu.provider.callbacks"],
    "jinja2": ["onnx2gpu.codegen"],
}


def within(module, *packages):
    return any(module == package or module.startswith(f"{package}.") for package in packages)


def running(node):
    """The nodes of a syntax tree, without what only a type checker reads."""
    yield node
    is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
    for child in node.orelse if is_for_types else ast.iter_child_nodes(node):
        yield from running(child)


def imports(module, walk):
    """The modules that one names, inside its functions too."""
    path = FILES[module]
    package = module if path.stem == "__init__" else module.rpartition(".")[0]
    for node in walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            members = (f"{source}.{alias.name}" for alias in node.names)
            yield from (member if member in FILES else source for member in members)


@pytest.fixture(scope="module")
def graph():
    return {module: set(imports(module, ast.walk)) for module in FILES}


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(graph, layer):
    members = [module for module in graph if within(module, layer)]
    assert members
    for module in members:
        ours = graph[module] & FILES.keys()
        assert not {name for name in ours if not within(name, layer, *MAY_IMPORT[layer])}, module


@pytest.mark.parametrize("library", LIBRARY_USERS)
def test_a_library_stays_in_its_layer(graph, library):
    users = [module for module in graph if any(within(name, library) for name in graph[module])]
    assert users
    assert not [module for module in users if not within(module, *LIBRARY_USERS[library])]


def test_there_is_no_cycle():
    graph = {module: set(imports(module, running)) for module in FILES}
    assert set(TopologicalSorter(graph).static_order()) >= graph.keys()
