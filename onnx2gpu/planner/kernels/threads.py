"""What several families need to count their threads."""

TYPICAL_SUBGROUP = 32
"""The size that cost models assume, whatever the device's is."""


def power_of_two_within(limit: int) -> int:
    """The greatest, and at least 1."""
    return 1 << (max(limit, 1).bit_length() - 1)
