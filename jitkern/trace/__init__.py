"""Whole functions: `jit` and `grad`."""
