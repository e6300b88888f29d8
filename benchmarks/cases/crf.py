"""Viterbi decoding."""

import numpy as np

import jitkern as jk
from benchmarks import peers
from benchmarks.case import Array, Call, Case, Data, Draw, Entry, Work
from benchmarks.peers import native


def _viterbi(emissions: Array, transitions: Array) -> Array:
    """Loops for Numba, ordered so that the innermost one vectorizes."""
    steps, tags = emissions.shape
    track, scores, best = np.zeros((steps, tags), np.int32), emissions[0].copy(), emissions[0].copy()
    for step in range(1, steps):
        best[:] = -1e30
        for source in range(tags):
            for tag in range(tags):
                score = scores[source] + transitions[source, tag]
                if score > best[tag]:
                    best[tag], track[step, tag] = score, source
        for tag in range(tags):
            scores[tag] = best[tag] + emissions[step, tag]
    path = np.full(steps, scores.argmax())
    for step in range(steps - 1, 0, -1):
        path[step - 1] = track[step, path[step]]
    return path


def decode(data: Data, steps: int, tags: int) -> Work:
    """One sequence."""
    emissions, transitions = data.normal(steps, tags), data.normal(tags, tags)
    rivals = [peers.numba(_viterbi, emissions, transitions), native.paddle_crf(emissions, transitions)]
    return Work(lambda: Call(jk.crf_decode, emissions, transitions), rivals)


def ragged(data: Data, count: int, steps: int, tags: int) -> Work:
    """A batch of sequences of about `steps`. The peer is called for each."""
    offsets = data.offsets(count, steps)
    emissions, transitions = data.normal(offsets[-1], tags), data.normal(tags, tags)

    def in_numba() -> Call:
        one, parts = peers.numba(_viterbi).prepare().function, np.split(emissions, offsets[1:-1])
        return Call(lambda: [one(part, transitions) for part in parts]).giving(np.concatenate)

    return Work(
        lambda: Call(jk.crf_decode, emissions, transitions, offsets=offsets), [Entry("numba", in_numba)]
    )


NAMED = [
    Case(decode, steps, tags)
    for steps, tags in ((30, 9), (200, 5), (50, 17), (100, 32), (100, 57), (50, 200))
]


def draw(draw: Draw) -> Case:
    """One sequence or a ragged batch, with any number of tags."""
    steps, tags = draw.size(2, 500), draw.size(2, 200)
    return draw.pick(Case(decode, steps, tags), Case(ragged, draw.size(2, 30), steps // 4 + 1, tags))
