"""A run's results: what is saved, and how it is printed."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Result:
    """One case in one dtype. Times are in seconds."""

    family: str
    name: str
    dtype: str
    ours: float | None = None
    limit: float = 0  # The least time that the machine's arithmetic and bandwidth allow; 0 if unknown.
    peers: dict[str, float] = field(default_factory=dict)
    problems: dict[str, str] = field(default_factory=dict)  # Why a contestant has no time.
    digest: list[float] = field(default_factory=list)  # Of the expected result, to check without the peers.

    @property
    def title(self) -> str:
        """Identifies the case."""
        return f"{self.family}/{self.name} {self.dtype.replace('float', 'f')}"

    @property
    def ratio(self) -> float:
        """The fastest peer's time over ours; 0 if either is missing."""
        return min(self.peers.values()) / self.ours if self.ours and self.peers else 0

    @property
    def share(self) -> float:
        """Our speed as a share of the machine's limit; 0 if unknown."""
        return self.limit / self.ours if self.ours else 0

    @property
    def on_target(self) -> bool:
        """Twice the fastest peer, or else at 90% of the limit and behind none."""
        return self.ratio >= 2 or (self.ratio >= 1 and self.share >= 0.9)


@dataclass
class Run:
    """Everything that one command measured."""

    settings: dict[str, Any]
    limits: dict[str, float]
    results: list[Result] = field(default_factory=list)
    startup: dict[str, float] = field(default_factory=dict)

    def save(self, path: Path) -> None:
        """Write the run as JSON."""
        path.write_text(json.dumps(asdict(self)))

    @classmethod
    def load(cls, path: Path) -> "Run":
        """Read what `save` wrote."""
        saved = json.loads(path.read_text())
        return cls(**saved | {"results": [Result(**result) for result in saved["results"]]})

    def compared(self) -> dict[str, list[Result]]:
        """The results that have a ratio, by family, worst first."""
        families: dict[str, list[Result]] = {}
        for result in self.results:
            if result.ratio:
                families.setdefault(result.family, []).append(result)
        return {name: sorted(results, key=lambda result: result.ratio) for name, results in families.items()}


def mean_ratio(results: Iterable[Result]) -> float:
    """The geometric mean of the ratios."""
    return statistics.geometric_mean(result.ratio for result in results)


def duration(seconds: float) -> str:
    """A time, to three digits."""
    for unit, scale in (("ns", 1e9), ("µs", 1e6), ("ms", 1e3)):
        if seconds * scale < 999.5:
            return f"{seconds * scale:.3g} {unit}"
    return f"{seconds:.3g} s"


def header(width: int) -> str:
    """The line above the rows."""
    return (
        f"{'case':{width}} {'jitkern':>8} {'ratio':>6} {'limit':>5}   peers, fastest first (* is on target)"
    )


def row(result: Result, width: int) -> str:
    """One line of the table."""
    ours = duration(result.ours) if result.ours else "-"
    ratio = f"{result.ratio:.2f}" if result.ratio else "-"
    share = f"{result.share:.0%}" if result.share else "-"
    notes = [
        f"{peer} {duration(result.peers[peer])}"
        for peer in sorted(result.peers, key=result.peers.__getitem__)
    ]
    notes += [f"[{name}: {problem}]" for name, problem in result.problems.items()]
    mark = "*" if result.on_target else " "
    return f"{result.title:{width}} {ours:>8} {ratio:>6} {share:>5} {mark} {', '.join(notes)}"


def summary(name: str, results: list[Result]) -> str:
    """One line on a group of results."""
    worst = min(results, key=lambda result: result.ratio)
    return (
        f"{name:10} geometric mean {mean_ratio(results):5.2f}, "
        f"{sum(result.on_target for result in results)} of {len(results)} on target, "
        f"{sum(result.ratio < 1 for result in results)} behind, worst {worst.ratio:.2f} ({worst.title})"
    )
