"""Convolution kernels. Each is a `Kernel` that writes the code, and a planner that fills it in.

A `problem` is one ordinary convolution. `direct`, `winograd` and `weight_gradient` cut it into `blocks` of
pixels, `stage` the inputs of a block in scratch memory with their padding, and multiply in register tiles.
`move` does the copying to and from there. `depthwise` reads the image where it is, in `strips`.
"""
