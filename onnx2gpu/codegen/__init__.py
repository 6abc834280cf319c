"""Turns kernel specifications into GLSL, and links the shaders into an executable."""
