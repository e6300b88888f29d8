"""The command line. It sets the environment first, since libraries read theirs when they are imported."""

import argparse
import os
import sys
from pathlib import Path

THREAD_VARIABLES = ("JITKERN", "OMP", "OPENBLAS", "MKL", "NUMBA", "NUMEXPR")
# ONNX Runtime and Paddle have no such switch.
AVX2_CAPS = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "FBGEMM_ENABLE_INSTRUCTIONS": "AVX2",
    "JITKERN_MAX_ISA": "avx2",
    "LIBXSMM_TARGET": "hsw",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
    "NUMBA_CPU_FEATURES": "",
    "NUMBA_CPU_NAME": "haswell",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
}
PEERS = ("numpy", "torch", "onnxruntime", "openvino", "paddle", "libxsmm", "numba", "numexpr")
SLOW_PEERS = ("torch.compile",)


def peer_list(text: str) -> list[str]:
    """Parse the value of --peers."""
    known = [*PEERS, *SLOW_PEERS]
    names = {"all": known, "none": []}.get(text, text.split(","))
    if unknown := set(names) - set(known):
        raise argparse.ArgumentTypeError(f"unknown {sorted(unknown)}; choose from {known}")
    return names


def parse_arguments() -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser("python -m benchmarks", description="Time jitkern against its peers.")
    add = parser.add_argument
    add("patterns", nargs="*", help="a family, or a part of 'family/case' in which * matches anything")
    add("--list", action="store_true", help="name the cases and stop")
    add("--seed", type=int, help="also draw random cases, named 'family/drawn ...'")
    add("--draws", type=int, default=8, help="random cases a family (default: 8)")
    add("--dtype", choices=["float32", "float64"], help="default: float32, and both for drawn cases")
    add("--threads", type=int, default=1)
    add("--isa", choices=["native", "avx2"], default="native", help="cap jitkern, and the peers that can be")
    add("--interface", choices=["function", "kernel", "jit"], default="function")
    add("--peers", type=peer_list, default=PEERS, help="comma-separated, 'none', or 'all' with torch.compile")
    add("--budget", type=float, default=20, help="milliseconds of timing a contestant (default: 20)")
    add("--baseline", type=Path, help="reuse the peers' times and results that --json saved in this file")
    add("--json", type=Path, help="save the results")
    add("--sort", action="store_true", help="list the worst ratio first")
    return parser.parse_args()


def main() -> int:
    """Run the benchmarks; the exit status is 1 if jitkern failed or was wrong on any case."""
    options = parse_arguments()
    os.environ.update({f"{prefix}_NUM_THREADS": str(options.threads) for prefix in THREAD_VARIABLES})
    for handicap in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(handicap, None)
    if options.isa == "avx2":
        os.environ.update(AVX2_CAPS)

    from benchmarks.runner import run

    return run(options)


if __name__ == "__main__":
    sys.exit(main())
