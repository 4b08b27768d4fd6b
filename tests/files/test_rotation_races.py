"""Rotation that overlaps the job's own work: its steps come while the job lists, plans or reads."""

import os
import random
import threading

import pytest

from dstream.connectors.files.content import Content
from dstream.connectors.files.listing import Watched
from tests.files.logs import Logs


def backdate(path, earlier):
    """logrotate gives a compressed log the mtime that it had when logrotate began, whatever was written since."""
    os.utime(path, ns=(earlier.st_atime_ns, earlier.st_mtime_ns))


@pytest.mark.parametrize("path", ["", "app.log"])
@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("history", [False, True])
@pytest.mark.slow
def test_a_compressed_log_is_known_though_its_mtime_is_from_before_its_last_lines(logs, path, copies, history):
    if history:  # It begins with all that is read of the next generation.
        logs.put("app.log.1", "a\nb\nold\n"), logs.pack("app.log.1"), logs.remove("app.log.1"), logs.tick()
    logs.put("app.log", "a\n")
    began = (logs.folder / "app.log").stat()
    logs.read(path=logs.folder / path), logs.tick(), logs.add("app.log", "b\n")
    before = logs.read(path=logs.folder / path)
    logs.add("app.log", "c\n")
    if history:
        logs.move("app.log.1.gz", "app.log.2.gz")
    (logs.copy if copies else logs.move)("app.log", "app.log.1"), logs.put("app.log", "d\n")
    logs.pack("app.log.1"), backdate(logs.folder / "app.log.1.gz", began), logs.remove("app.log.1")
    assert logs.read(path=logs.folder / path) == f"{before} c d"


def test_a_generation_from_before_the_job_does_not_stand_in_for_a_deleted_log(logs):
    logs.put("app.log.1", "started\nold\n"), logs.tick(), logs.put("app.log", "started\n")
    logs.read(path=logs.folder / "app.log"), logs.remove("app.log"), logs.move("app.log.1", "app.log.2")
    logs.put("app.log", "new\n")
    assert logs.read(path=logs.folder / "app.log") == "started new"


def test_a_renamed_log_does_not_wait_for_its_half_compressed_copy(logs, caplog):
    logs.put("app.log", "a\n")
    logs.read(), logs.add("app.log", "b\n"), logs.move("app.log", "app.log.1"), logs.put("app.log", "c\n")
    logs.pack("app.log.1"), os.truncate(logs.folder / "app.log.1.gz", 15)
    assert logs.read() == "a b c"
    assert "not found" not in caplog.text


def test_a_log_that_is_renamed_again_just_as_it_is_recognised_is_read_once(bench, monkeypatch):
    files = Logs(bench, restarts=False)

    def birth(self, name):
        asked.append(name)
        if asked.count("a") == 2 and name == "a":
            files.move("a", "b")
        return real(self, name)

    files.put("app.log", "x\n")
    files.read(), files.move("app.log", "a")
    asked, real = [], Watched.birth
    monkeypatch.setattr(Watched, "birth", birth)
    files.read(), files.add("b", "y\n")
    assert not (files.folder / "a").exists()
    assert files.read() == "x y"


@pytest.mark.parametrize("seed", range(int(os.environ.get("SEEDS", 6))))
def test_a_step_of_a_rotation_may_come_before_any_access_to_a_file_on_any_thread(bench, monkeypatch, seed):
    rng, files, written, lock = random.Random(seed), Logs(bench, restarts=False), [], threading.Lock()
    copies, compresses, delays = rng.random() < 0.4, rng.random() < 0.8, rng.random() < 0.3
    path, chance = files.folder / rng.choice(["", "*.log", "app.log"]), rng.choice([0.1, 0.3, 0.6])

    def write():
        for _ in range(rng.randrange(1, 3)):
            files.tick(), written.append(f"line-{len(written)}"), files.add("app.log", f"{written[-1]}\n")
            yield

    def compress(name, began):
        yield files.put(f"{name}.gz", b"")
        yield files.put(f"{name}.gz", b"\x1f\x8b\x08")
        yield files.pack(name)
        yield backdate(files.folder / f"{name}.gz", began)
        yield files.remove(name)

    def rotations():
        for turn in range(4):
            yield from write()
            began = (files.folder / "app.log").stat()
            yield from write()
            if compresses and delays and turn:
                yield from compress("app.log.1", (files.folder / "app.log.1").stat())
            for name in sorted(os.listdir(files.folder), reverse=True)[:-1]:
                yield files.move(name, name.replace(name[8], str(int(name[8]) + 1)))
            files.tick()
            yield (files.copy if copies else files.move)("app.log", "app.log.1")
            yield files.put("app.log", "")
            yield from write()
            if compresses and not delays:
                yield from compress("app.log.1", began)

    def interrupted(real):
        def access(*given, **options):
            with lock:
                while rng.random() < chance and next(steps, "done") != "done":
                    fired.append(real.__name__)
            return real(*given, **options)

        return access

    files.put("app.log", "first\n")
    files.read(path=path)
    steps, fired = rotations(), []
    for owner, name in [(Content, "_fetch"), (Watched, "files"), (Watched, "stat"), (Watched, "birth")]:
        monkeypatch.setattr(owner, name, interrupted(getattr(owner, name)))
    while steps.gi_frame:
        bench.ssc.step()
    assert set(fired) - {"files"}, "no step came between two listings"
    assert sorted(files.read().split()) == sorted(["first", *written])
