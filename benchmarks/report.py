"""Turn saved runs into the tables and the plot of docs/performance.md: `python -m benchmarks.report FILE...`.

Each run gets a column of ratios, and the first is shown in detail. The plot and the losses cover them all.
"""

import argparse
import itertools
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from benchmarks import limits, startup
from benchmarks.results import Result, Run, duration, mean_ratio

MARKER = "<!-- benchmarks.report writes what is between these two marks. -->"
TIE = 0.9  # the clock's drift can explain a ratio from here to 1
SHOWN = (  # the starts of the titles of the cases that are listed one by one
    "overhead/add 8 ",
    "seq_pool/ragged sum 256 20 ",
    "norm/softmax",
    "matmul/small",
    "matmul/large product 1024",
    "recurrent/sequence",
    "formula/mlp",
    "models/",
    "training/",
)


def table(rows: list[list[str]]) -> str:
    """A Markdown table whose first row is its header."""
    return "\n".join(f"| {' | '.join(row)} |" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])


def label(run: Run) -> str:
    """What sets a run apart."""
    settings, dtypes = run.settings, {result.dtype for result in run.results}
    words = ["drawn" if run.results[0].name.startswith("drawn") else "named"]
    words += dtypes if len(dtypes) == 1 else []
    words += [f"{settings['threads']} threads"] * (settings["threads"] > 1)
    words += [settings[key] for key in ("isa", "interface") if settings[key] not in ("native", "function")]
    return ", ".join(words)


def family_table(runs: list[Run]) -> str:
    """The mean and the worst ratio of each family in each run."""
    rows = [["Family", *map(label, runs)]]
    groups = [run.compared() for run in runs]
    for group in groups:
        group["**all**"] = sorted(itertools.chain(*group.values()), key=lambda result: result.ratio)
    for family in groups[0]:
        cells = [
            f"{mean_ratio(group[family]):.2f} ({group[family][0].ratio:.2f})" if family in group else ""
            for group in groups
        ]
        rows.append([family, *cells])
    everything = [group["**all**"] for group in groups]
    rows.append(
        ["on target", *(f"{sum(x.on_target for x in cases)} of {len(cases)}" for cases in everything)]
    )
    return table(rows)


def case_table(cases: list[tuple[str, Result]]) -> str:
    """Each case beside its fastest peer."""
    rows = [["Case", "jitkern", "Fastest peer", "Ratio", "Share of limit"]]
    for title, result in cases:
        peer = min(result.peers, key=result.peers.__getitem__)
        times = duration(result.ours or 0), f"{peer} {duration(result.peers[peer])}"
        rows.append([title, *times, f"{result.ratio:.2f}", f"{result.share:.0%}" if result.share else ""])
    return table(rows)


def plot(runs: list[Run], path: Path) -> None:
    """A dot for each case, and a bar for each family's mean."""
    pooled = Run({}, {}, [result for run in runs for result in run.results])
    families = sorted(pooled.compared().items(), key=lambda item: mean_ratio(item[1]))
    figure, axes = plt.subplots(figsize=(8, 1.2 + 0.3 * len(families)), layout="constrained")
    jitter = np.random.default_rng(0)
    for height, (_, results) in enumerate(families):
        ratios = [result.ratio for result in results]
        colors = ["tab:red" if ratio < 1 else "tab:blue" for ratio in ratios]
        axes.scatter(ratios, height + jitter.uniform(-0.2, 0.2, len(ratios)), s=9, c=colors, alpha=0.5, lw=0)
        axes.vlines(mean_ratio(results), height - 0.35, height + 0.35, color="black")
    axes.scatter([], [], s=9, c="tab:blue", label="a case")
    axes.scatter([], [], s=9, c="tab:red", label="a case behind a peer")
    axes.scatter([], [], marker="|", c="black", label="geometric mean")
    axes.axvline(1, color="gray", lw=1)
    axes.axvline(2, color="gray", lw=1, linestyle=":", label="the target")
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_yticks(range(len(families)), [family for family, _ in families])
    axes.set_xlabel("Speed relative to the fastest peer")
    axes.set_title(f"{len(pooled.results)} cases on {runs[0].settings['cpu']}")
    figure.savefig(path, dpi=110)


def sections(runs: list[Run], picture: str) -> list[str]:
    """The generated paragraphs."""
    first = runs[0]
    shown = [(result.title, result) for result in first.results if result.title.startswith(SHOWN)]
    losses = [(f"{x.title} ({label(run)})", x) for run in runs for x in run.results if 0 < x.ratio < TIE]
    losses.sort(key=lambda loss: loss[1].ratio)
    return [
        "## Results",
        f"![Speed relative to the fastest peer, by family]({picture})",
        "Each cell is the geometric mean of a family's ratios, with its worst ratio in brackets.",
        family_table(runs),
        f"Measured on {first.settings['cpu']}. {limits.describe(first.limits)}",
        "\n".join(["```sh", *(f"python -m benchmarks {run.settings['command']}" for run in runs), "```"]),
        *([startup.describe(first.startup)] if first.startup else []),
        f"## Every case below a ratio of {TIE}",
        case_table(losses) if losses else "None.",
        f"## Some cases ({label(first)})",
        case_table(shown),
    ]


def main() -> None:
    """Replace the generated part of the page, and save the plot beside it."""
    parser = argparse.ArgumentParser("python -m benchmarks.report", description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, help="files that --json saved")
    parser.add_argument("--page", type=Path, default=Path(__file__).parents[1] / "docs/performance.md")
    options = parser.parse_args()
    runs = [Run.load(path) for path in options.runs]
    if failed := [result.title for run in runs for result in run.results if "jitkern" in result.problems]:
        parser.error(
            f"a report would hide the {len(failed)} cases on which jitkern failed, such as {failed[0]}"
        )
    before, _, after = options.page.read_text().split(MARKER)
    picture = options.page.with_suffix(".png")
    plot(runs, picture)
    options.page.write_text(before + "\n\n".join([MARKER, *sections(runs, picture.name), MARKER]) + after)


if __name__ == "__main__":
    main()
