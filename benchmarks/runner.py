"""Select the cases, run them and print the table."""

import importlib
import pkgutil
import shlex
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from benchmarks import cases, limits, peers, results, startup
from benchmarks.case import Case, Data, Draw
from benchmarks.contest import contest
from benchmarks.results import Result, Run
from benchmarks.timing import keep_freed_memory
from jitkern.runtime import host

FAMILIES = [module.name for module in pkgutil.iter_modules(cases.__path__)]


def matches(title: str, patterns: list[str]) -> bool:
    """Whether any pattern picks this case. A family's name picks that family alone."""
    globs = [f"{pattern}/*" if pattern in FAMILIES else f"*{pattern}*" for pattern in patterns]
    return not patterns or any(fnmatchcase(title, glob) for glob in globs)


def family_cases(family: str, options: Namespace) -> Iterator[tuple[Case, Result]]:
    """A family's named cases and then its drawn ones, each with an empty result."""
    module = importlib.import_module(f"benchmarks.cases.{family}")
    dtypes = getattr(module, "DTYPES", ("float32", "float64"))
    if options.dtype and options.dtype not in dtypes:
        return
    for case in module.NAMED:
        yield case, Result(family, case.name, options.dtype or "float32")
    if options.seed is not None and hasattr(module, "draw"):
        draw = Draw(f"{family} {options.seed}")
        for index in range(options.draws):
            case = module.draw(draw)
            yield case, Result(family, f"drawn {case.name}", options.dtype or dtypes[index % len(dtypes)])


def settings_of(options: Namespace) -> dict[str, Any]:
    """What a saved run records about its command and machine."""
    cpu = Path("/proc/cpuinfo").read_text().partition("model name")[2].splitlines()[0].strip("\t: ")
    asked = {"command": shlex.join(sys.argv[1:]), "threads": options.threads, "isa": options.isa}
    return asked | {"interface": options.interface, "cpu": cpu, "target": host.isa().name}


def load_baseline(options: Namespace) -> Run:
    """The saved run to compare with, or an empty one."""
    if not options.baseline:
        return Run({}, {})
    baseline = Run.load(options.baseline)
    for key in ("threads", "isa"):
        if baseline.settings[key] != getattr(options, key):
            sys.exit(f"{options.baseline} has --{key} {baseline.settings[key]}, not {getattr(options, key)}")
    return baseline


def measure_cases(chosen: list[tuple[Case, Result]], baseline: Run, run: Run, options: Namespace) -> None:
    """Add the cases' results to the run, and print them."""
    saved = {result.title: result for result in baseline.results}
    width = max(len(result.title) for _, result in chosen)
    print(results.header(width))
    for case, result in chosen:
        if known := saved.get(result.title):
            result.peers, result.digest = known.peers, known.digest
        work = case.build(Data(result.name, result.dtype))
        if not contest(work, result, options):
            continue
        result.limit = limits.least_time(run.limits, work, result.dtype, options.threads)
        run.results.append(result)
        if not options.sort:
            print(results.row(result, width), flush=True)
    if options.sort:
        for result in sorted(run.results, key=lambda result: result.ratio):
            print(results.row(result, width))
    families = run.compared()
    if len(families) > 1:
        families["all"] = [result for result in run.results if result.ratio]
    for family, compared in families.items():
        print(results.summary(family, compared))


def run(options: Namespace) -> int:
    """Do what the command line asks, and return the exit status."""
    every = [pair for family in FAMILIES for pair in family_cases(family, options)]
    chosen = [(case, result) for case, result in every if matches(result.title, options.patterns)]
    with_startup = matches("startup", options.patterns)
    if not chosen and not with_startup:
        sys.exit(f"no case matches {options.patterns}; the families are startup, {', '.join(FAMILIES)}")
    if options.list:
        print(*(result.title for _, result in chosen), sep="\n")
        return 0

    if missing := [peer for peer in options.peers if not peers.installed(peer)]:
        print(f"skipped, as not installed: {', '.join(missing)}")
        options.peers = [peer for peer in options.peers if peer not in missing]
    if options.isa != "native":
        print("onnxruntime and paddle cannot be capped, and use every instruction of this CPU")
    warnings.filterwarnings("ignore", module="paddle|torch|benchmarks")  # Peers' notices break up the table.
    keep_freed_memory()
    baseline = load_baseline(options)
    this_run = Run(settings_of(options), baseline.limits or limits.measure(options.threads))
    print(limits.describe(this_run.limits))
    if with_startup:
        this_run.startup = startup.measure()
        print(startup.describe(this_run.startup))
    if chosen:
        measure_cases(chosen, baseline, this_run, options)
    if options.json:
        this_run.save(options.json)
    return any("jitkern" in result.problems for result in this_run.results)
