"""Pool a ragged batch of sequences, and look at the kernel that does it."""

import numpy as np

import jitkern as jk


def main() -> None:
    """Pool three sequences, and then take a kernel by its attributes."""
    x = np.arange(12, dtype=np.float32).reshape(6, 2)
    offsets = np.array([0, 2, 2, 6])  # the sequences are x[0:2], x[2:2] and x[2:6]
    for mode in ("sum", "mean", "sqrt", "max"):
        print(f"{mode:>4}: {', '.join(map(str, jk.seq_pool(x, offsets, mode)))}")

    # The attributes hold the width and the mode, so the same machine code serves every height.
    kernel = jk.kernel(jk.SeqPool(width=64, mode="mean", dtype="float32"))
    print(f"\n{kernel.name}, {len(kernel.code)} bytes, {kernel.key}")
    rng, out = np.random.default_rng(0), np.empty(64, np.float32)
    for height in (3, 50, 700):
        x = rng.standard_normal((height, 64), np.float32)
        error = np.abs(kernel(x, out=out) - x.mean(axis=0, dtype=np.float64)).max()
        print(f"{height:4} rows: largest error {error:.1e}, {jk.cache_info().entries} kernels in the cache")


if __name__ == "__main__":
    main()
