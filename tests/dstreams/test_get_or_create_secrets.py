"""`getOrCreate` neither saves a password nor goes on using an old one, wherever the job keeps it."""

import base64
import runpy
import sys
import textwrap
from urllib.parse import quote

import pytest

from tests.dstreams.test_get_or_create import saved_bytes

pytestmark = pytest.mark.slow

SCRIPT = """
import base64, functools, os, pathlib, types, urllib.parse
import pandas as pd
from dstream import StreamingContext, StreamingListener

class Client:
    def __init__(self, login):
        self.login = login
    def send(self, rdd):
        print(self.login)

{before}

def setup():
    print("set up")
    ssc = StreamingContext()
    totals = ssc.queueStream([[("a", 1)]] * 3).updateStateByKey(lambda new, old: sum(new) + (old or 0))
    totals.foreachRDD(lambda rdd: print("total", rdd.values().sum()))
{inside}
    return ssc

with StreamingContext.getOrCreate("ckpt", setup) as ssc:
    ssc.step()
"""
READ = 'os.environ["BLUE"]'
SHOW = "totals.foreachRDD(lambda rdd: print(held))"
PLACES = {
    "global": (f"held = {READ}", SHOW),
    "closure": ("", f"held = {READ}\n{SHOW}"),
    "URL": (f"held = 'postgresql://me:' + urllib.parse.quote({READ}, safe='') + '@db/shop'", SHOW),
    "header": ("", f"held = {{'X-Who': 'Bearer ' + {READ}}}\n{SHOW}"),
    "global header": (f"held = {{'Authorization': {READ}}}", SHOW),
    "changed by set-up": ("held = {}", f"held['who'] = {READ}\n{SHOW}"),
    "encoded": ("", f"held = base64.b64encode({READ}.encode())\n{SHOW}"),
    "object": ("", f"totals.foreachRDD(Client({READ}).send)"),
    "part of an object": (f"config = types.SimpleNamespace(x={READ})", f"held = config.x\n{SHOW}"),
    "partial": ("", f"totals.foreachRDD(functools.partial(lambda held, rdd: print(held), {READ}))"),
    "default": ("", f"totals.foreachRDD(lambda rdd, *, held={READ}: print(held))"),
    "broadcast": ("", f"b = ssc.sparkContext.broadcast({READ})\ntotals.foreachRDD(lambda rdd: print(b.value))"),
    "file": ("", f"held = pathlib.Path('mounted').read_text()\n{SHOW}"),
    "SQL": (
        "",
        f"rows = ssc.tableStream([pd.DataFrame({{'n': [1]}})] * 3).select(\"'\" + {READ} + \"' AS x\")\n"
        "rows.toDStream().foreachRDD(lambda rdd: print(rdd.collect()))",
    ),
}


def forms(password):
    return [password, quote(password, safe=""), base64.b64encode(password.encode()).decode()]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(before, inside):
        (tmp_path / "job.py").write_text(SCRIPT.format(before=before, inside=textwrap.indent(inside, "    ")))
        runpy.run_path(str(tmp_path / "job.py"), run_name="__main__")
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["job.py"])
    return run


@pytest.mark.parametrize("place", PLACES.values(), ids=PLACES)
def test_a_password_is_not_saved_and_is_rotated(run, tmp_path, monkeypatch, place):
    for total, password in enumerate(["Zq7 first/dummy", "Xk2 second/dummy"], 1):
        if "mounted" in place[1]:
            (tmp_path / "mounted").write_text(password)
        else:
            monkeypatch.setenv("BLUE", password)
        printed, saved = run(*place), saved_bytes(tmp_path / "ckpt")
        assert f"total {total}" in printed and any(form in printed for form in forms(password))
        assert not any(form.encode() in saved for form in forms(password))


@pytest.mark.parametrize("place", ["closure", "global", "encoded", "SQL"])
@pytest.mark.parametrize("words", ["--password {}", "--login={}", "-p {}", "{}"])
def test_a_password_on_the_command_line_is_not_saved(run, tmp_path, monkeypatch, place, words):
    password = "Zq7firstdummy"
    monkeypatch.setattr(sys, "argv", ["job.py", *words.format(password).split()])
    printed = run(*(part.replace(READ, "os.sys.argv[-1].split('=')[-1]") for part in PLACES[place]))
    assert any(form in printed for form in forms(password))
    assert not any(form.encode() in saved_bytes(tmp_path / "ckpt") for form in forms(password))


@pytest.mark.parametrize("name", ["Authorization", "passphrase", "Cookie", "X-Api-Key", "sasl.jaas.config"])
def test_a_secret_that_is_written_in_the_script_is_known_by_its_name(run, tmp_path, name):
    assert "hunter2" in run("", f"held = {{{name!r}: 'hunter2'}}\n{SHOW}")
    assert b"hunter2" not in saved_bytes(tmp_path / "ckpt")


@pytest.mark.parametrize("is_global", [False, True])
def test_a_variable_that_is_set_later_replaces_its_default(run, monkeypatch, is_global):
    read = "held = os.environ.get('BLUE', 'nothing')"
    place = (read, SHOW) if is_global else ("", f"{read}\n{SHOW}")
    assert "nothing" in run(*place) and "set up" not in run(*place)
    monkeypatch.setenv("BLUE", "Zq7dummy")
    assert "Zq7dummy" in run(*place)


def test_a_job_that_reads_its_password_as_it_runs_is_set_up_once(run, tmp_path, monkeypatch):
    printed = []
    for password in ("Zq7first", "Xk2second"):
        monkeypatch.setenv("BLUE", password)
        printed += run("", f"totals.foreachRDD(lambda rdd: print({READ}))").splitlines()
    assert printed == ["set up", "total 1", "Zq7first", "total 2", "Xk2second"]
    assert b"Zq7first" not in saved_bytes(tmp_path / "ckpt")


def test_a_graph_that_was_saved_before_is_deleted(run, tmp_path, monkeypatch):
    monkeypatch.setenv("BLUE", "Zq7dummy")
    run("", "")
    assert (tmp_path / "ckpt" / "graph").exists()
    run(*PLACES["closure"])
    assert not (tmp_path / "ckpt" / "graph").exists()
