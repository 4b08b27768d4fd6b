"""`dstream replay`."""

import argparse
import contextlib
import itertools
import sys
from collections.abc import Sequence

import pyarrow as pa

from dstream.cli import script
from dstream.cli.reporting import UsageError, show, show_table
from dstream.core.messages import count, format_time
from dstream.core.storage import Storage
from dstream.driver.job import Job
from dstream.history.compare import Diff, Difference
from dstream.history.replay import Replay, replayable
from dstream.history.retained import Retained
from dstream.history.states import in_order


def replay(options: argparse.Namespace) -> int:
    """Run the script until it would start its job, and run old batches under that job instead."""
    if options.last is not None and options.last < options.first:
        raise UsageError(f"--to {options.last} is before --from {options.first}")
    script.prepare(options.job, options.job_arguments, options.conf)
    with contextlib.ExitStack() as stack:
        master = script.master_of(options, stack)
        return script.inside_job(options, lambda job, storage: _replay(options, job, storage), master)


def _replay(options: argparse.Namespace, job: Job, storage: Storage) -> int:
    live = Retained(storage)
    numbers = replayable(live, options.first, options.last)
    run = Replay(job, live, options.into, callbacks=options.callbacks, resets=options.reset)
    diff = Diff(live, run.storage, run.real_sinks)
    with contextlib.closing(run.run(numbers)) as batches:
        for past, commit, names in batches:
            for subject, difference in diff.add(past, commit, names) if options.diff else ():
                when = format_time(commit.time_ms // 1000 * 10**6)
                _show_difference(f"batch {commit.batch}, {when}, {subject}", difference)
            if sys.stderr.isatty() and not options.callbacks:
                print(f"batch {commit.batch} of {numbers[-1]}\r", end="", file=sys.stderr, flush=True)
    show(f"Replayed {count(len(numbers), 'batch')} ({_spans(numbers)}) into {run.into.url}", lines=9)
    return _sum_up(diff) if options.diff else 0


def _show_difference(title: str, difference: Difference) -> None:
    print(f"{title}:")
    show(f"  {difference.text}", lines=3)
    if difference.gone is not None and difference.new is not None:
        sides = enumerate((difference.gone, difference.new))
        marked = [rows.append_column("", pa.repeat(mark, rows.num_rows)) for mark, rows in sides]
        old, new = marked[0], marked[1].select(marked[0].column_names)
        # In one table the two versions of a row are neighbours, but a column's type may have changed.
        for rows in [in_order(pa.concat_tables([old, new]))] if old.schema.equals(new.schema) else marked:
            signs = pa.array(["-", "+"]).take(rows[rows.num_columns - 1])
            show_table(rows.remove_column(rows.num_columns - 1).add_column(0, "", signs))
    print(flush=True)


def _sum_up(diff: Diff) -> int:
    verdicts = [
        f"differs in batch{'es' * (len(batches) > 1)} {_spans(batches)}" if batches else "the same"
        for batches in diff.batches.values()
    ]
    subjects = [*map(str, diff.batches), *diff.unseen]
    verdicts += ["not compared: a commit does not record a callback's rows"] * len(diff.unseen)
    print()
    show_table(pa.table({"step": subjects, "against what was committed": verdicts}))
    differing = sorted({batch for batches in diff.batches.values() for batch in batches})
    if differing:
        print(f"\nDifferences in {count(len(differing), 'batch')}. The first is batch {differing[0]}.")
    else:
        print(f"\nNo difference{' in what could be compared' if diff.unseen else ''}.")
    return 1 if differing else 0


def _spans(numbers: Sequence[int]) -> str:
    """Rising numbers in short.

    >>> _spans([1, 2, 3, 7])
    '1-3, 7'
    """
    runs = ([n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs)
