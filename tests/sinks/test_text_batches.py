"""`saveAsTextFiles` writes PySpark's layout exactly once, and overwrites nothing."""

import itertools
import shutil

from dstream.connectors.text_batches import TextBatchSink
from tests.errors import raises
from tests.sinks.conftest import START_MS, Place

FIRST, THIRD = f"words-{START_MS}.txt", f"words-{START_MS + 2000}.txt"
BATCHES = [["é", ("a", 1)], [], [b"raw"]]
WRITTEN = {
    f"{FIRST}/_SUCCESS": "",
    f"{FIRST}/part-00000": "é\n",
    f"{FIRST}/part-00001": "('a', 1)\n",
    f"{THIRD}/_SUCCESS": "",
    f"{THIRD}/part-00000": "raw\n",
}


def job(place, batches, checkpoint="ckpt", master="local[2]", sinks=1, **options):
    ssc = place.context(checkpoint, master)
    rows = ssc.queueStream([ssc.sparkContext.parallelize(batch, 2) for batch in batches])
    for _ in range(sinks):
        rows.saveAsTextFiles(f"{place.url}/words", "txt", storageOptions=place.options, **options)
    return ssc


def run(*args, **options):
    with job(*args, **options) as ssc:
        ssc.processAllAvailable()


def contents(place):
    return {name: place.storage.read(name).decode() for name in place.everything() if "/." not in f"/{name}"}


def lines(place):
    return sorted("".join(contents(place).values()).split())


def test_each_batch_with_rows_gets_a_folder(place, master):
    run(place, BATCHES, master=master)
    assert contents(place) == WRITTEN


def test_a_crash_at_any_change_leaves_the_same_folder(place, kill_at):
    written = {name: text for name, text in WRITTEN.items() if name.startswith(FIRST)}
    for count in itertools.count():
        here = Place(f"{place.url}/{count}", place.options, place.scratch / str(count))
        killed = kill_at(job(here, BATCHES[:1]), count, here.storage.root)
        seen = contents(here)
        assert seen.items() <= written.items()
        assert f"{FIRST}/_SUCCESS" not in seen or f"{FIRST}/part-00001" in seen
        run(here, BATCHES[:1])
        assert (contents(here), here.staged()) == (written, [])
        if not killed:
            break
    assert count == 8


def test_a_late_repeat_does_not_bring_back_a_folder(local, monkeypatch):
    calls, publish = [], TextBatchSink.publish
    monkeypatch.setattr(TextBatchSink, "publish", lambda *args: (calls.append(args), publish(*args)))
    run(local, BATCHES)
    shutil.rmtree(f"{local.url}/{FIRST}")
    publish(*calls[0])
    assert local.storage.list() == [".dstream", THIRD]


def test_a_fresh_checkpoint_refuses_old_folders_and_appending_overwrites_none(place):
    run(place, [["old"]])
    with raises("OUTPUT_EXISTS", FIRST):
        run(place, [["new"]], checkpoint="fresh")
    run(place, [["new"]], checkpoint="fresh", ifExists="append")
    assert contents(place)[f"{FIRST}/part-00000"] == "old\n"
    assert lines(place) == ["new", "old"]


def test_a_folder_from_another_program_is_not_overwritten(place):
    place.storage.write(f"{FIRST}/part-00000", b"theirs\n")
    run(place, [["ours"]], ifExists="append")
    assert lines(place) == ["ours", "theirs"]


def test_other_files_beside_the_prefix_are_no_obstacle(local):
    for name in ("notes.txt", "words-2024.txt", f"words-more-{START_MS}.txt/part-00000"):
        local.storage.write(name, b"")
    run(local, [["ours"]])
    assert lines(local) == ["ours"]


def test_two_sinks_with_one_prefix_both_keep_their_rows(local):
    run(local, [["twice"]], sinks=2)
    assert lines(local) == ["twice", "twice"]
