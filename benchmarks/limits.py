"""The machine's limits: peak arithmetic for each type, and bandwidth at each cache level."""

import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from benchmarks.case import Array, Work
from jitkern import vector
from jitkern.runtime import host
from jitkern.runtime.cache import map_code
from jitkern.runtime.libc import ffi

CHAINS = 12  # Independent sums: enough to fill the pipelines, few enough for AVX2's registers.
BLOCK = 512  # The bytes of one turn of a streaming loop.
PRODUCTS_A_LANE = {"float32": 1, "float64": 1, "bfloat16": 2, "int8": 4}
STREAM_COUNTS = (1, 4)  # Some levels give a core more when it reads several places at once.


def arithmetic_kernel(kind: str) -> bytes:
    """Nothing but multiply-adds, CHAINS of them for each work item."""
    b = vector.Builder(host.isa())
    step, total_type, operand_type = {
        "bfloat16": (vector.dot_bfloat16, "float32", "int32"),
        "int8": (vector.dot_bytes, "int32", "int32"),
    }.get(kind, (lambda total, x, y: vector.fma(x, y, total), kind, kind))
    address = b.arg(0)
    x = b.load(address, operand_type)
    totals = [b.var(b.zeros(total_type)) for _ in range(CHAINS)]
    with b.loop(b.end):
        for total in totals:
            total.set(step(total, x, x))
    for total in totals:
        b.store(address, total)
    return b.finish()


def streaming_kernel(kind: str, streams: int, bypass_cache: bool) -> bytes:
    """For each work item, "read" a buffer, "copy" its first half to its second, or "update" it in place."""
    b = vector.Builder(host.isa())
    start, size = b.args(2)
    part = size // (streams * (2 if kind == "copy" else 1))
    sources = [start + part * stream for stream in range(streams)]
    targets = [source + part * streams for source in sources] if kind == "copy" else sources
    totals = [b.var(b.zeros("float32")) for _ in range(8)]
    with b.loop(b.end), b.loop(0, part, BLOCK // streams) as i:
        for stream in range(streams):
            for index, offset in enumerate(range(0, BLOCK // streams, b.isa.vector_bytes)):
                value = b.load(sources[stream] + i + offset, "float32")
                if kind == "read":
                    total = totals[(2 * stream + index) % len(totals)]
                    total.set(total | value)
                else:
                    b.store(targets[stream] + i + offset, value | 1, stream=bypass_cache)
    b.fence()
    for total in totals:
        b.store(start, total)
    return b.finish()


def items_a_second(kernel: bytes, buffers: list[Array], items: int) -> float:
    """The best rate of a kernel, run on one thread for each buffer."""
    code = map_code("limit", kernel)
    function = ffi.cast("int64_t (*)(int64_t *, int64_t, int64_t, void *)", code.address)

    def timed(buffer: Array, core: int) -> tuple[float, float]:
        os.sched_setaffinity(0, {core})  # The scheduler may take longer than this call to part two threads.
        arguments = ffi.new("int64_t[]", [buffer.ctypes.data, buffer.size])
        begin = time.perf_counter()
        function(arguments, 0, items, ffi.NULL)
        return begin, time.perf_counter()

    cores = sorted(os.sched_getaffinity(0))
    with ThreadPoolExecutor(len(buffers)) as pool:
        spans = [np.ptp(list(pool.map(timed, buffers, itertools.cycle(cores)))) for _ in range(4)]
    return items * len(buffers) / float(min(spans))


def capacities(threads: int) -> dict[str, int]:
    """The bytes that the threads can keep at each level. L3 is shared, and the others are a core's own."""
    l1, l2, l3 = host.cache_sizes()
    return {"L1": l1 * threads, "L2": l2 * threads, "L3": l3}


def aligned_buffers(total: int, count: int) -> list[Array]:
    """About `total` bytes in page-aligned parts, sized to keep the streams in different cache sets."""
    size = (total // count // (2 * BLOCK) | 1) * 2 * BLOCK
    blocks = [np.ones(size + 4096, np.uint8) for _ in range(count)]
    return [block[-block.ctypes.data % 4096 :][:size] for block in blocks]


def measure(threads: int) -> dict[str, float]:
    """Operations a second for each type, and bytes a second read, copied and updated at each level."""
    limits = {}
    for kind, products in PRODUCTS_A_LANE.items():
        lanes = host.isa().vector_bytes // (8 if kind == "float64" else 4)
        zeros = [np.zeros(4096, np.uint8) for _ in range(threads)]
        limits[kind] = (
            items_a_second(arithmetic_kernel(kind), zeros, 1_000_000) * CHAINS * lanes * products * 2
        )

    room = capacities(threads)
    sizes = {"L1": room["L1"] // 2, "L2": room["L2"] // 2, "L3": room["L3"] // 4, "memory": room["L3"] * 4}
    for level, size in sizes.items():
        buffers = aligned_buffers(size, threads)
        rate = partial(items_a_second, buffers=buffers, items=max(1, 4 * room["L3"] * threads // size))
        for kind in ("read", "copy", "update"):
            bypasses = (False, True) if (level, kind) == ("memory", "copy") else (False,)
            variants = itertools.product(STREAM_COUNTS, bypasses)
            passes = max(rate(streaming_kernel(kind, *variant)) for variant in variants)
            limits[f"{level} {kind}"] = passes * buffers[0].size / (2 if kind == "copy" else 1)
    return limits


def least_time(limits: dict[str, float], work: Work, dtype: str, threads: int) -> float:
    """The time that arithmetic alone needs, or the bandwidth of the level that holds the data."""
    footprint = work.read + work.written
    level = next((level for level, size in capacities(threads).items() if footprint <= size), "memory")
    read, copy, update = (limits[f"{level} {kind}"] for kind in ("read", "copy", "update"))
    return max(
        work.flops / limits[work.arithmetic or dtype],
        work.read / read,
        work.written / copy,
        work.updated / update,
        footprint / max(read, 2 * copy),
    )


def describe(limits: dict[str, float]) -> str:
    """The limits in a sentence."""
    peaks = ", ".join(f"{kind} {limits[kind] / 1e9:.0f}" for kind in PRODUCTS_A_LANE)
    levels = ", ".join(
        f"{level} "
        + "/".join(f"{limits[f'{level} {kind}'] / 1e9:.0f}" for kind in ("read", "copy", "update"))
        for level in ("L1", "L2", "L3", "memory")
    )
    return f"Peak GOP/s: {peaks}. GB/s read/copied/updated: {levels}."
