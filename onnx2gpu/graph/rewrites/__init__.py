"""Rewrites that make a graph cheaper on any device."""
