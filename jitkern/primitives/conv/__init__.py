"""Convolutions. `forward`, `transposed` and `quantized` hold the public functions.

Each records a `layer`. One of the `choices` then prepares its weights, and records the step that `sums`.
"""
