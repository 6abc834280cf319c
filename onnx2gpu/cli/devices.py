"""`onnx2gpu devices`."""

from dataclasses import asdict

import onnx2gpu
from onnx2gpu.cli.output import print_json, print_table, progress
from onnx2gpu.cli.text import amount_text
from onnx2gpu_runtime.capabilities import Capabilities
from onnx2gpu_runtime.vulkan import software


def devices(install_software: bool, install_validation: bool, as_json: bool) -> None:
    if install_software or install_validation:
        with progress(f"Installing the software driver in {software.prefix()}"):
            software.install(validation=install_validation)
    found = onnx2gpu.devices()
    if as_json:
        print_json([asdict(device) for device in found])
        return
    rows = [
        (
            device.index,
            device.name,
            device.kind,
            amount_text(device.memory_bytes, "B"),
            f"{device.driver}, Vulkan {device.api_version}",
            _fast_paths(device.capabilities),
        )
        for device in found
    ]
    print_table(["Device", "Name", "Kind", "Memory", "Driver", "Fast paths"], rows)


def _fast_paths(capabilities: Capabilities) -> str:
    paths = [name for name in ("float16", "int64", "float64") if getattr(capabilities, name)]
    if capabilities.subgroup_size:
        paths.insert(0, f"subgroups of {capabilities.subgroup_size}")
    if unit := capabilities.matrix:
        paths.insert(0, f"{unit.rows}x{unit.columns}x{unit.depth} matrices")
    return ", ".join(paths) or "none"
