"""Regenerates the compatibility matrix: `python -m compat_matrix --help`."""
