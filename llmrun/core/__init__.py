"""The types and utilities that all packages share. Nothing here imports numba."""
