"""Takes back what drivers advertise but do wrongly or slowly."""

from dataclasses import replace

from ..capabilities import Capabilities
from ..vulkan.adapter import Adapter
from ..vulkan.vk import lib

AMD = 0x1002
INTEL = 0x8086
QUALCOMM = 0x5143
LAVAPIPE_LOOP_LIMIT = 65_535


def apply(adapter: Adapter, capabilities: Capabilities) -> Capabilities:
    if adapter.core_1_2.driverID == lib.VK_DRIVER_ID_MESA_LLVMPIPE:
        capabilities = replace(capabilities, max_loop_iterations=LAVAPIPE_LOOP_LIMIT)
        if capabilities.matrix and capabilities.subgroup_size != capabilities.matrix.rows:
            # With 512-bit vectors, it crashes as it compiles them.
            capabilities = replace(capabilities, matrix=None)
    if adapter.core_1_2.driverID == lib.VK_DRIVER_ID_MOLTENVK:
        # Its translation to Metal can fail on shaders with many such buffers.
        capabilities = replace(capabilities, access_qualifiers=False)
    if _has_faulty_subgroups(adapter):
        capabilities = replace(capabilities, subgroup_size=None, matrix=None)
    if capabilities.matrix and _has_poor_matrices(adapter):
        capabilities = replace(capabilities, matrix=None)
    return capabilities


def _has_faulty_subgroups(adapter: Adapter) -> bool:
    driver = adapter.core_1_2.driverID
    # Turnip's compiler crashes on large shaders that demand full subgroups.
    if driver == lib.VK_DRIVER_ID_MESA_TURNIP:
        return True
    # On macOS, AMD's subgroup arithmetic and shuffles fail.
    return bool(driver == lib.VK_DRIVER_ID_MOLTENVK and adapter.properties.vendorID == AMD)


def _has_poor_matrices(adapter: Adapter) -> bool:
    vendor = adapter.properties.vendorID
    if vendor == AMD and adapter.core_1_2.driverID != lib.VK_DRIVER_ID_MESA_RADV:
        # AMD's own drivers emulate them before RDNA3, which also brought this dot product.
        return not (
            adapter.has_1_3
            and adapter.query(
                "ShaderIntegerDotProductProperties"
            ).integerDotProduct4x8BitPackedMixedSignednessAccelerated
        )
    if vendor == INTEL:
        # They lose to plain code before Xe2, whose subgroups are the first at least 16 wide.
        return bool(adapter.query("SubgroupSizeControlProperties").minSubgroupSize < 16)
    # Adreno cannot hold the tiles that suit other GPUs.
    return bool(vendor == QUALCOMM)
