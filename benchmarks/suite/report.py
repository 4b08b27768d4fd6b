"""Saved results as Markdown, which reads as well in a terminal. A section with no runs is left out."""

import numpy as np

from benchmarks.nexmark.queries import QUERIES
from benchmarks.suite.targets import WORKLOADS, batch_ms, targets, warm

NAMES = {
    "threads": "dstream, threads",
    "cluster": "dstream, cluster",
    "spark": "Spark",
    "bytewax": "Bytewax",
    "duckdb": "One-shot DuckDB",
}
_BAR = 50


def report(results):
    workloads = {name: results.of(name) for name in WORKLOADS}
    times = {name: {engine: batch_ms(run) for engine, run in runs.items()} for name, runs in workloads.items()}
    sections = {
        "Runs": _about(results),
        "The median warm batch, and its ratio to dstream's on threads": _times(times) + _notes(results),
        "Each round's median": _rounds(workloads),
        "Chart: shorter is faster": _chart(times),
        "Peak memory": _memory({**workloads, "nexmark": results.of("nexmark")}),
        "From starting a process to its first commit": _starts(results.of("start")),
        "From a file's arrival to its published output": _latencies(results.of("latency")),
        "Nexmark: the median warm batch": _times(_by_query(results.of("nexmark")), "Query"),
        "Targets": _targets(results),
        "Failures": _failures(results),
    }
    return "\n\n".join(f"## {title}\n\n{text}" for title, text in sections.items() if text) or "There are no results."


def _table(head, rows):
    if not rows:
        return ""
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _by_engine(title, figures, show):
    """`figures` is by row and then by engine. `show` is given a row and an engine."""
    engines = [engine for engine in NAMES if any(engine in row for row in figures.values())]
    rows = [
        [f"`{name}`", *(show(row, engine) if engine in row else "" for engine in engines)]
        for name, row in figures.items()
        if row
    ]
    return _table([title, *map(NAMES.get, engines)], rows)


def _ms(value):
    return f"{value:,.{1 if value < 100 else 0}f} ms"


def _about(results):
    runs = [run for part in results.runs.values() for run in part.values()]
    if not runs:
        return ""
    ends, machines = [run["ended"] for run in runs], sorted({run["machine"] for run in runs})
    software = sorted({pin.replace("==", " ") for run in runs for pin in run["software"]})
    trial = "" if results.scale == 1 else f"\nThis is a trial at scale {results.scale:g}; the targets are for scale 1."
    return f"From {min(ends)} to {max(ends)}, on {'; '.join(machines)}.\nWith {', '.join(software)}.{trial}"


def _times(times, title="Workload"):
    def show(row, engine):
        ratio = f" ({row[engine] / row['threads']:.2f}x)" if engine != "threads" and "threads" in row else ""
        return _ms(row[engine]) + ratio

    return _by_engine(title, times, show)


def _rounds(workloads):
    repeated = {name: {on: run for on, run in runs.items() if "rounds_ms" in run} for name, runs in workloads.items()}
    return _by_engine("Workload", repeated, lambda row, engine: ", ".join(map(_ms, row[engine]["rounds_ms"])))


def _notes(results):
    notes = ["In `state`, Bytewax has a tenth of the keys."] if "bytewax" in results.of("state") else []
    if stock := results.of("tick-stock").get("spark"):
        notes.append(f"With its stock checkpoint settings, Spark takes {_ms(batch_ms(stock))} in `tick`.")
    return "".join(f"\n\n{note}" for note in notes)


def _by_query(runs):
    times = {name: {} for name in QUERIES}
    for engine, run in runs.items():
        for name, batches_ms in run["queries"].items():
            times[name][engine] = np.median(warm(batches_ms))
    return times


def _memory(workloads):
    return _by_engine("Workload", workloads, lambda row, engine: f"{row[engine]['peak_mb']:,.0f} MB")


def _chart(times):
    """Each workload has a scale of its own."""
    lines = []
    for name, row in times.items():
        for place, engine in enumerate(sorted(row, key=row.get)):
            whole, eighths = divmod(max(1, round(8 * _BAR * row[engine] / max(row.values()))), 8)
            bar = ("█" * whole + " ▏▎▍▌▋▊▉"[eighths]).rstrip()
            lines.append(f"{'' if place else name:8} {NAMES[engine]:17} {bar} {_ms(row[engine])}")
        lines += [""] if row else []
    return "\n".join(["```", *lines[:-1], "```"]) if lines else ""


def _starts(runs):
    return _table(
        ["Engine", "Median"], [[NAMES[on], _ms(np.median(runs[on]["starts_ms"]))] for on in NAMES if on in runs]
    )


def _latencies(runs):
    rows = [
        [NAMES[engine], *map(_ms, np.percentile(warm(runs[engine]["latencies_ms"]), [50, 95, 100]))]
        for engine in NAMES
        if engine in runs
    ]
    return _table(["Engine", "Median", "95th percentile", "Worst"], rows)


def _targets(results):
    rows = [
        [
            *(target.what, target.engine, f"{target.figure:,.{2 if target.unit == 'x' else 1}f}{target.unit}"),
            *(f"{target.bound} {target.limit:g}{target.unit}", "met" if target.met else "MISSED", target.detail),
        ]
        for target in targets(results)
    ]
    return _table(["Measure", "On", "Figure", "Target", "Verdict", "Detail"], rows)


def _failures(results):
    return "\n".join(
        f"- `{part}` on {engine}: {run['failure'].splitlines()[-1]}"
        for part, runs in results.runs.items()
        for engine, run in runs.items()
        if "failure" in run
    )
