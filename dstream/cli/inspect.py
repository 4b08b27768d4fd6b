"""The commands that look into a checkpoint, copy from it or replay it. None of them writes to it."""

import argparse
import contextlib
import itertools
import json
import shlex
import sys
from collections import Counter
from collections.abc import Sequence

import pyarrow as pa
from dask.utils import format_bytes

from dstream.checkpoint.records import Commit
from dstream.cli import script
from dstream.cli.reporting import UsageError, show, show_table
from dstream.core.frames import to_pandas
from dstream.core.messages import count, format_time
from dstream.core.progress import Progress
from dstream.core.storage import Storage
from dstream.driver.job import Job
from dstream.expr.database import json_lines, query
from dstream.history.checkpoint import batch_table, step_table
from dstream.history.compare import Diff, Difference
from dstream.history.rejected import REASONS_FILE, Choice, export, newest_rejected, rejected_tables
from dstream.history.replay import Replay, replayable
from dstream.history.retained import Retained, first_replayable
from dstream.history.savepoint import savepoint as make_savepoint
from dstream.history.states import SavedState, in_order

_BATCHES, _ROWS, _REJECTED = 20, 40, 10
"""How many are shown unless `--limit` says."""


def inspect(options: argparse.Namespace) -> int:
    retained = Retained(Storage(options.checkpoint))
    newest = retained.newest() or retained.log.newest()
    if options.batch is not None:
        _show_batch(retained, retained.commit(options.batch), options.json)
    elif options.json:
        tables = {"steps": step_table(newest), "batches": batch_table(retained.commits(options.since, options.limit))}
        texts = {key: to_pandas(rows).to_json(orient="records", date_format="iso") for key, rows in tables.items()}
        print(json.dumps({"job": retained.job, **{key: json.loads(text) for key, text in texts.items()}}))
    elif newest is None:
        print(f"Job {retained.job} has not committed a batch yet.")
    else:
        commits = list(retained.commits(options.since, options.limit or _BATCHES))  # Before a running job moves on.
        _show_job(retained, newest)
        _show_batches(batch_table(commits), newest)
    return 0


def state(options: argparse.Namespace) -> int:
    if options.job is None:
        return _show_state(options, Storage(options.checkpoint))
    script.prepare(options.job, options.job_arguments, None)
    return script.inside_job(options, lambda job, storage: _show_state(options, storage))


def rejected(options: argparse.Namespace) -> int:
    retained, choice = Retained(Storage(options.checkpoint)), Choice(options.reason, options.first, options.last)
    if options.export is not None:
        if options.json or options.limit:
            raise UsageError("--export takes neither --json nor --limit; choose rows with --reason, --from and --to")
        target = Storage(options.export)
        if written := export(retained, choice, target):
            show_table(pa.table({"folder": list(written), "records": list(written.values())}))
            print(f"Written to {target.url}, where {REASONS_FILE} says what is wrong with each.")
        else:
            print("No rejected rows, so nothing was written.")
    elif options.json:
        limited = options.limit and [newest_rejected(retained, choice, options.limit)]
        for rows in limited or rejected_tables(retained, choice):
            _print_json_lines(rows)
    else:
        _show_rejected(retained, choice, options.limit or _REJECTED)
    return 0


def savepoint(options: argparse.Namespace) -> int:
    target = Storage(options.destination)
    commit = make_savepoint(Retained(Storage(options.checkpoint)), target, options.batch)
    print(f"{target.url} holds the job as it was after batch {commit.batch}, {_time(commit)} UTC.")
    if commit.sealed:
        print("The job had finished by then, so it takes no more input. Choose an earlier --batch for one that does.")
    else:
        print(f"A job started from it goes on with batch {commit.batch + 1}, and refuses the old job's output.")
    for name in (name for name, step in commit.steps.items() if step.role == "sink" and step.value):
        print(f'The old job did not stop gracefully, so "{name}" may not have written this batch. The new job will.')
        print(f"If the new job writes elsewhere, leave that to the old one with: --reset {shlex.quote(name)}")
    return 0


def _show_job(retained: Retained, newest: Commit) -> None:
    first = first_replayable(newest)
    print(f"Job {retained.job} retains batches {newest.oldest} to {newest.batch}.", end=" ")
    print(f"A replay can begin at {first}." if first <= newest.batch else "That is too few for a replay.")
    if newest.author:
        print(f"It is a savepoint of job {newest.author}.")
    if newest.sealed:
        print("It has finished, and takes no more input.")
    elif retained.plan(newest.batch + 1) and retained.last_batch() == newest.batch:
        print(f"Batch {newest.batch + 1} is planned and not committed: it is running, has failed or was cut short.")
    sizes, steps = Progress.from_json(newest.progress).state_bytes, step_table(newest)
    shown = [format_bytes(sizes[name]) if name in sizes else "" for name in newest.steps]
    print()
    show_table(steps.rename_columns(["step", "role", "reads or writes"]).add_column(2, "size", [shown]))


def _show_batches(batches: pa.Table, newest: Commit) -> None:
    columns = """batch, date_trunc('second', time) AS "time (UTC)", duration_ms::bigint AS ms, rows_in AS "in",
        rows_out AS "out", rejected"""
    if batches["watermark"].null_count < batches.num_rows:
        columns += ", coalesce(date_trunc('second', watermark)::varchar, '') AS watermark"
    print()
    show_table(query(f"SELECT {columns} FROM t", t=batches), fit=False)
    if batches.num_rows < (total := newest.batch + 1 - newest.oldest):
        print(f"{batches.num_rows} of {count(total, 'batch')}. --since TIME and --limit N show others.")


def _show_batch(retained: Retained, commit: Commit, as_json: bool) -> None:
    with retained.reading(commit.batch):
        inputs = retained.log.plan(commit.batch).inputs
    progress = Progress.from_json(commit.progress)
    if as_json:
        print(json.dumps({**vars(progress), "inputs": inputs, "resets": commit.resets}))
        return
    print(f"Batch {commit.batch}, at {_time(commit)} UTC, took {progress.duration_ms:,.0f} ms.")
    if progress.watermark_us is not None:
        print(f"Its watermark was {format_time(progress.watermark_us)}.")
    if commit.resets:
        print(f"It started these steps afresh: {', '.join(commit.resets)}")
    for name, entry in inputs.items():
        read = f"read {count(progress.rows_in.get(name, 0), 'row')} of"
        show(f'source "{name}" {"gave up a range of" if name in commit.dropped else read} {entry["origin"]}')
        show(f"  {json.dumps(entry['range'], ensure_ascii=False)}")
    counted = {"given to": progress.rows_out, "rejected as": progress.rejected, "unmatched at": progress.unmatched}
    for verb, counts in counted.items():
        for name, rows in counts.items():
            show(f'{count(rows, "row")} {verb} "{name}"')


def _show_state(options: argparse.Namespace, storage: Storage) -> int:
    retained = Retained(storage)
    commit = retained.commit(options.batch)
    saved = SavedState(storage, commit, options.name)
    with retained.reading(commit.batch):
        if options.json and not options.limit:
            for rows in saved.matching(options.where):
                _print_json_lines(saved.as_text(rows))
            return 0
        rows, total = saved.first(options.where, options.limit or _ROWS)
    if options.json:
        _print_json_lines(saved.as_text(rows))
        return 0
    show_table(saved.as_text(rows))
    others = f"; these are the first {rows.num_rows}. --where SQL and --limit N show others" * (rows.num_rows < total)
    print(f"{count(total, 'row')}{others}")
    return 0


def _show_rejected(retained: Retained, choice: Choice, limit: int) -> None:
    totals, spans = Counter[str](), dict[str, tuple[int, int]]()
    for rows in rejected_tables(retained, choice):
        reason, batch = rows["reason"][0].as_py(), rows["batch"][0].as_py()
        totals[reason] += rows.num_rows
        spans[reason] = (spans.get(reason, (batch,))[0], batch)
    if not totals:
        print("No rejected rows.")
        return
    for row in newest_rejected(retained, choice, limit).to_pylist():
        show(f"batch {row['batch']}, {row['reason']}: {row['origin']}")
        show(f"  {row['detail']}", lines=3)
        show(f"  {row['record']}", lines=3)
    firsts, lasts = zip(*spans.values(), strict=True)
    print()
    show_table(pa.table({"reason": [*totals], "rows": [*totals.values()], "first batch": firsts, "last batch": lasts}))
    if totals.total() > limit:
        print(f"Above are the last {limit} of {totals.total():,}. --limit N shows more, and --export DIR writes all.")


def _print_json_lines(rows: pa.Table) -> None:
    for part in rows.to_batches(10_000) if rows.num_rows else ():
        print(*json_lines(pa.table(part)).to_pylist(), sep="\n")


def _time(commit: Commit) -> str:
    return format_time(commit.time_ms // 1000 * 1_000_000)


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
                _show_difference(f"batch {commit.batch}, {_time(commit)}, {subject}", difference)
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
    subjects = [*diff.batches, *diff.unseen]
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
