"""Finding and opening devices, and deciding which of their features to trust."""
