"""Convolution kernels. Most copy a cache-sized block of the image, with its padding, and work there."""
