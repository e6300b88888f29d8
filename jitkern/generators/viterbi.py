"""The best tag path of each sequence: a forward pass with tags across the lanes, then backtracking."""

from dataclasses import dataclass
from math import inf

from jitkern.generators.jitcode import JitCode
from jitkern.generators.pieces import pieces, vectors
from jitkern.runtime.sizes import next_power_of_two, round_up
from jitkern.runtime.views import ITEMSIZES
from jitkern.vector import Builder, Int, IntLike, Mask, Vec, fma, permute, select, where
from jitkern.vector.dtypes import INTEGER
from jitkern.x86 import Isa


@dataclass(frozen=True)
class Viterbi(JitCode):
    """Work items are sequences, which the offsets delimit, or else are all `length` rows long.

    Arguments: emissions and their row stride, transitions, start and end (or 0), offsets, length, the path,
    and the trail: `trail_bytes` for each row, to hold the best previous tag of each tag.
    """

    tags: int
    dtype: str
    emissions: str  # the storage of the emissions; the other scores are `dtype`
    offsets: str | None
    has_start: bool
    has_end: bool

    @property
    def tag_storage(self) -> str:
        """The narrowest integer that holds a tag."""
        return "uint8" if self.tags <= 256 else "uint16" if self.tags <= 65536 else "int32"

    def lanes(self, isa: Isa) -> int:
        """The tags in one vector."""
        return min(isa.vector_bytes // ITEMSIZES[self.dtype], max(4, next_power_of_two(self.tags)))

    def padded_tags(self, isa: Isa) -> int:
        """The tags, rounded up to whole vectors."""
        return round_up(self.tags, self.lanes(isa))

    def trail_bytes(self, isa: Isa) -> int:
        """The size of one row of the trail."""
        return self.padded_tags(isa) * ITEMSIZES[self.tag_storage]

    def scratch_bytes(self, isa: Isa) -> int:
        """Room for the scores of two steps, and for the transitions in aligned rows."""
        return (2 + self.tags) * self.padded_tags(isa) * ITEMSIZES[self.dtype]

    def gen_code(self, b: Builder) -> None:
        _Decoder(self, b).decode_sequences()


def _beats(candidate: Vec, best: Vec) -> Mask:
    """Where a later candidate replaces the best under `np.argmax`'s rule: the first maximum or NaN wins."""
    return ~(candidate <= best) & (best == best)


class _Decoder:
    """Writes the kernel. The quick passes assume that no score is NaN or +inf, or are redone carefully."""

    def __init__(self, code: Viterbi, b: Builder) -> None:
        self.code, self.b = code, b
        self.emissions, self.stride, self.transitions, self.start, self.end, *rest = b.args(9)
        self.offsets, self.length, self.path, self.trail = rest
        self.lanes, self.size = code.lanes(b.isa), ITEMSIZES[code.dtype]
        self.trail_bytes, self.tag_size = code.trail_bytes(b.isa), ITEMSIZES[code.tag_storage]
        self.row_bytes = code.padded_tags(b.isa) * self.size
        self.scores, self.next_scores = b.var(b.scratch), b.var(b.scratch + self.row_bytes)
        self.moves = b.scratch + 2 * self.row_bytes
        # The sum of the positive parts of scores: it stays below infinity while the quick passes are right.
        self.peak = b.var(b.zeros(code.dtype, self.lanes))

    def decode_sequences(self) -> None:
        b, tags = self.b, self.code.tags
        # Each thread reuses the trail of its first row, which the longest of its sequences cannot outgrow.
        self.trail = self.trail + self._first_row(b.begin) * self.trail_bytes
        with b.loop(select(self._longest() > 1, tags, 0)) as source:  # a single step makes no move
            for tag, count in vectors(b, tags, self.lanes):
                moves = self._load(self.transitions + (source * tags + tag) * self.size, count)
                self._keep(self.moves + source * self.row_bytes, tag, moves)
        transitions_peak = self.peak + 0.0
        with b.loop(b.begin, b.end) as sequence:
            first = self._first_row(sequence)
            steps = self._first_row(sequence + 1) - first
            with b.if_(steps > 0):
                rows = self.emissions + first * self.stride
                self.peak.set(transitions_peak)
                if tags <= self.lanes:
                    self._forward_in_registers(rows, steps)
                else:
                    self._forward(rows, steps, careful=False)
                with b.if_(~(self.peak < inf).all(), rare=True):
                    self._forward(rows, steps, careful=True)
                self._backtrack(self.path + first * 8, steps)

    def _longest(self) -> Int:
        """The most steps in one of this thread's sequences."""
        if self.code.offsets is None:
            return self.length
        longest = self.b.var(0)
        with self.b.loop(self.b.begin, self.b.end) as sequence:
            longest.set(longest.max(self._first_row(sequence + 1) - self._first_row(sequence)))
        return longest

    def _first_row(self, sequence: Int) -> Int:
        if self.code.offsets is None:
            return sequence * self.length
        return self.b.load_int(self.offsets + sequence * ITEMSIZES[self.code.offsets], self.code.offsets)

    def _load(self, address: Int, count: IntLike, storage: str = "") -> Vec:
        dtype = self.code.dtype
        return self.b.load(address, storage or dtype, dtype, lanes=self.lanes, count=count)

    def _emission(self, row: Int, tag: IntLike, count: int) -> Vec:
        return self._load(row + tag * ITEMSIZES[self.code.emissions], count, self.code.emissions)

    def _first_scores(self, row: Int, tag: IntLike, count: int) -> Vec:
        scores = self._emission(row, tag, count)
        return scores + self._load(self.start + tag * self.size, count) if self.code.has_start else scores

    def _watch(self, scores: Vec) -> None:
        self.peak.set(self.peak + self.b.zeros(scores.dtype, self.lanes).max(scores))

    def _tag(self, tag: int) -> Vec:
        return self.b.full(tag, INTEGER[self.size], self.lanes)

    def _forward_in_registers(self, rows: Int, steps: Int) -> None:
        """The forward pass where one vector holds every tag. A step's latency is all that counts."""
        b, tags = self.b, self.code.tags
        moves = [self._load(self.moves + i * self.row_bytes, self.lanes) for i in range(tags)]
        scores, row, trail = b.var(self._first_scores(rows, 0, tags)), b.var(rows), b.var(self.trail)
        with b.loop(1, steps):
            row.set(row + self.stride)
            trail.set(trail + self.trail_bytes)
            self._watch(scores)
            rivals = [(permute(scores, [i] * self.lanes) + moves[i], self._tag(i)) for i in range(tags)]
            best, previous = _tournament(rivals)
            scores.set(best + self._emission(row, 0, tags))
            b.store(trail, previous, self.code.tag_storage)
        b.store(self.scores, scores)

    def _forward(self, rows: Int, steps: Int, careful: bool) -> None:
        b, tags = self.b, self.code.tags
        row, trail = b.var(rows), b.var(self.trail)
        for tag, count in vectors(b, tags, self.lanes):
            self._keep(self.scores, tag, self._first_scores(row, tag, count))
        with b.loop(1, steps):
            row.set(row + self.stride)
            trail.set(trail + self.trail_bytes)
            for first, size in pieces(b, tags, self.lanes * (1 if careful else (b.isa.registers - 6) // 2)):
                for index, (best, previous) in enumerate(self._best_moves(first, size, careful)):
                    tag, count = first + index * self.lanes, size - index * self.lanes
                    self._keep(self.next_scores, tag, best + self._emission(row, tag, count))
                    b.store(trail + tag * self.tag_size, previous, self.code.tag_storage)
            swapped = b.var(self.scores)
            self.scores.set(self.next_scores)
            self.next_scores.set(swapped)

    def _keep(self, row: Int, tag: Int, scores: Vec) -> None:
        self._watch(scores)
        self.b.store(row + tag * self.size, scores)

    def _best_moves(self, first: Int, count: int, careful: bool) -> list[tuple[Vec, Vec]]:
        """For each vector of some tags, the best score of a move into it, and the tag that it is from."""
        b, dtype, starts = self.b, self.code.dtype, range(0, count, self.lanes)
        found = [(b.var(b.full(-inf, dtype, self.lanes)), b.var(self._tag(0))) for _ in starts]
        source, moves = b.var(self._tag(0)), b.var(self.moves + first * self.size)
        with b.loop(self.code.tags) as i:
            score = b.broadcast(self.scores + i * self.size, dtype, lanes=self.lanes)
            for start, (best, previous) in zip(starts, found, strict=True):
                # A product with 1 moves the sum off the pipes that the comparison and maximum need.
                candidate = fma(self._load(moves + start * self.size, self.lanes), 1.0, score)
                wins = _beats(candidate, best) if careful else candidate > best
                previous.set(where(wins, source, previous))
                best.set(where(wins, candidate, best) if careful else candidate.max(best))
            source.set(source + 1)
            moves.set(moves + self.row_bytes)
        return found

    def _last_tag(self) -> Int:
        b, dtype = self.b, self.code.dtype
        best, tag = b.var(b.full(-inf, dtype, 1)), b.var(0)
        with b.loop(self.code.tags) as i:
            score = b.load(self.scores + i * self.size, dtype, lanes=1)
            if self.code.has_end:
                score = score + b.load(self.end + i * self.size, dtype, lanes=1)
            with b.if_(_beats(score, best).any()):
                best.set(score)
                tag.set(i)
        return tag

    def _backtrack(self, path: Int, steps: Int) -> None:
        b = self.b
        tag, trail = self._last_tag(), b.var(self.trail + (steps - 1) * self.trail_bytes)
        with b.loop(steps - 1, 0, -1) as step:
            b.store_int(path + step * 8, tag)
            tag.set(b.load_int(trail + tag * self.tag_size, self.code.tag_storage))
            trail.set(trail - self.trail_bytes)
        b.store_int(path, tag)


def _tournament(rivals: list[tuple[Vec, Vec]]) -> tuple[Vec, Vec]:
    """The first best of some (score, tag) pairs, in as few dependent rounds as possible."""
    if len(rivals) == 1:
        return rivals[0]
    half = (len(rivals) + 1) // 2
    (early, early_tag), (late, late_tag) = _tournament(rivals[:half]), _tournament(rivals[half:])
    return late.max(early), where(late > early, late_tag, early_tag)
