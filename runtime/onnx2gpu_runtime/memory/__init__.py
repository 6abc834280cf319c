"""Allocating memory, copying to and from it, and the arrays that stay on a device."""
