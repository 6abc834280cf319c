"""Thin wrappers around Vulkan's objects and calls, and the shader compiler."""
