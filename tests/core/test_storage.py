"""Exclusive creation is what every commit rule rests on, so one suite runs over every kind of store."""

import pickle
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from dstream.core.storage import Storage
from tests.errors import raises


@pytest.fixture(params=["local", "memory", "s3"])
def storage(request, tmp_path):
    if request.param == "s3":
        return Storage(f"{request.getfixturevalue('bucket')}/job", request.getfixturevalue("minio"))
    return Storage(tmp_path / "job" if request.param == "local" else f"memory://{uuid.uuid4().hex}")


@pytest.mark.slow
def test_one_of_many_racing_creators_wins_and_its_content_is_whole(storage):
    barrier = threading.Barrier(4)

    def create(name, racer):
        barrier.wait()
        try:
            storage.create(name, bytes([racer]) * 1000)
        except FileExistsError:
            return None
        return racer

    with ThreadPoolExecutor(4) as pool:
        for speculative_run in range(15):
            [winner] = [
                racer for racer in pool.map(create, [f"log/{speculative_run}"] * 4, range(4)) if racer is not None
            ]
            assert storage.read(f"log/{speculative_run}") == bytes([winner]) * 1000
    assert storage.list("log") == sorted(map(str, range(15)))


def test_an_empty_file_is_not_overwritten(storage):
    storage.create("epoch", b"")
    with pytest.raises(FileExistsError):
        storage.create("epoch", b"")


def test_listings_show_what_another_process_has_just_written(storage):
    storage.write("files/a", b"a")
    assert (storage.list("files"), storage.list("absent"), storage.exists("files/b")) == (["a"], [], False)
    pickle.loads(pickle.dumps(storage)).write("files/b", b"bcd")
    assert (storage.list("files"), storage.exists("files/b"), storage.read("files/b", 1, 2)) == (["a", "b"], True, b"c")


def test_publishing_and_deleting_can_be_repeated(storage):
    storage.write("staged/a", b"rows")
    for _ in range(2):
        storage.publish([("staged/a", "out/deep/a")])
        assert (storage.list("staged"), storage.read("out/deep/a")) == ([], b"rows")
    for _ in range(2):
        storage.delete(["out/deep/a"])
        assert not storage.exists("out/deep/a")


def test_a_relative_path_keeps_its_meaning_in_another_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sent = pickle.dumps(Storage("here"))
    monkeypatch.chdir("/")
    pickle.loads(sent).write("file", b"x")
    assert (tmp_path / "here" / "file").read_bytes() == b"x"


@pytest.mark.parametrize(("given", "cause"), [((None,), "a path is"), (("out", "key"), "storageOptions must be")])
def test_arguments_of_the_wrong_type_are_named(given, cause):
    with raises("INVALID_ARGUMENT", cause):
        Storage(*given)
