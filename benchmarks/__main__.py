"""Run dstream and its peers in turn on the same input, check every result, and report against the targets.

    python -m benchmarks                                        # everything
    python -m benchmarks words tick --engines threads,duckdb    # again; the other figures stay as they were
    python -m benchmarks --rounds 3                             # steadier, on a machine whose speed wanders
    python -m benchmarks --scale 0.01                           # a trial, whose figures are kept apart
    python -m benchmarks --report                               # only draw the report

The peers are installed with pip on first use. Spark needs Java 17. The exit status is 1 if a run failed or gave a
wrong result; a missed target does not change it.
"""

import argparse
import collections
import sys
import time
from pathlib import Path

import psutil

from benchmarks.engines.order import CORES
from benchmarks.suite.home import PEERS, Home
from benchmarks.suite.parts import ENGINES, PARTS
from benchmarks.suite.report import report
from benchmarks.suite.results import Results
from benchmarks.suite.runs import RunFailed
from benchmarks.suite.targets import WORKLOADS, batch_ms

_HOME = Path(__file__).with_name(".home")


def parse(arguments):
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__, formatter_class=formatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--engines", type=lambda text: text.split(","), default=ENGINES, help=",".join(ENGINES))
    parser.add_argument("--scale", type=float, default=1.0, help="shrink the input and the live runs by this factor")
    rounds = "run each workload's engines in turn so many times, and keep each engine's middle round"
    parser.add_argument("--rounds", type=int, default=1, help=rounds)
    parser.add_argument("--home", type=Path, default=_HOME, help="the folder for peers, input and results")
    parser.add_argument("--prepare", action="store_true", help="only install the peers and write the input")
    parser.add_argument("--report", action="store_true", help="only draw the report, from the saved results")
    options = parser.parse_args(arguments)
    for given, known in ((options.parts, PARTS), (options.engines, ENGINES)):
        if unknown := [name for name in given if name not in known]:
            parser.error(f"{unknown[0]!r} is not one of {', '.join(known)}")
    if not 0.001 <= options.scale <= 1:
        parser.error("--scale is from 0.001 to 1")
    if options.rounds < 1:
        parser.error("--rounds is at least 1")
    return options


def middle(rounds):
    """The round with the median time, unless one has failed."""
    if failed := [figures for figures in rounds if "failure" in figures]:
        return failed[0]
    if len(rounds) == 1:
        return rounds[0]
    return {**sorted(rounds, key=batch_ms)[len(rounds) // 2], "rounds_ms": [*map(batch_ms, rounds)]}


def measure(home, runs, results):
    """Returns whether all went well. A run that fails is recorded as such, and the others go on."""
    if hasattr(psutil.Process, "cpu_affinity"):  # Every engine inherits it, and so gets the same cores.
        psutil.Process().cpu_affinity(psutil.Process().cpu_affinity()[:CORES])
    well, rounds = True, collections.defaultdict(list)
    for number, (name, engine) in enumerate(runs, 1):
        print(f"[{number}/{len(runs)}] {name} on {engine}", end=": ", file=sys.stderr, flush=True)
        began = time.monotonic()
        try:
            figures = PARTS[name].measure(home, engine)
        except RunFailed as failure:
            figures, well = {"failure": str(failure)}, False
        rounds[name, engine].append(figures)
        results.save(name, engine, middle(rounds[name, engine]))
        print(figures.get("failure", "done"), f"({time.monotonic() - began:.0f} s)", file=sys.stderr)
    return well


def main(arguments=None):
    options, well = parse(arguments), True
    home = Home(options.home, options.scale)
    results = Results(home.folder / f"results-{options.scale:g}.json", options.scale)
    runs = [
        (name, engine)
        for name in options.parts or PARTS
        for _ in range(options.rounds if name in WORKLOADS else 1)
        for engine in PARTS[name].engines
        if engine in options.engines
    ]
    if not options.report:
        for name, engine in runs:
            if engine in PEERS:
                home.python(engine)
            for wanted in PARTS[name].inputs(engine):
                home.input(wanted)
        if options.prepare:
            return 0
        well = measure(home, runs, results)
    print(report(results))
    return 0 if well else 1


if __name__ == "__main__":
    sys.exit(main())
