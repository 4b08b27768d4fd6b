"""What a context offers besides making RDDs."""

import importlib
import sys
import uuid
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.errors import raises


@pytest.mark.parametrize("zipped", [False, True])
def test_tasks_import_an_added_file(anywhere, zipped, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    name = f"rates_{uuid.uuid4().hex}"
    path = tmp_path / f"{name}.{'zip' if zipped else 'py'}"
    if zipped:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr(f"{name}.py", "RATE = 3")
    else:
        path.write_text("RATE = 3")
    anywhere.addPyFile(path)
    assert anywhere.parallelize([1, 2], 2).map(lambda n: n * importlib.import_module(name).RATE).collect() == [3, 6]


def test_a_missing_file_cannot_be_added(sc, tmp_path):
    with raises("INVALID_ARGUMENT", "absent.py"):
        sc.addPyFile(tmp_path / "absent.py")


def test_local_properties_belong_to_their_thread(sc):
    sc.setJobGroup("nightly", "Sums the day")
    keys = ["spark.jobGroup.id", "spark.job.description"]
    assert [sc.getLocalProperty(key) for key in keys] == ["nightly", "Sums the day"]
    with ThreadPoolExecutor(1) as other:
        assert list(other.map(sc.getLocalProperty, keys)) == [None, None]
