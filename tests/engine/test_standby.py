"""A standby writes nothing while another driver is alive, and goes on from it once it is not."""

import threading

import pyarrow as pa
import pytest

from dstream import Checkpoint
from dstream.core import launch
from dstream.core.clock import Clock, ManualClock
from dstream.testing import driverOf, jobOf, openJob, setClock, setRunOptions
from tests.engine.support import START_MS, Store, as_totals, context, eventually, expected_totals, totals
from tests.errors import raises

CHECKPOINT = "sim://store/ckpt"


class Scripted(ManualClock):
    """Calls `meanwhile(seconds)` at each of the standby's waits, which last a second."""

    def __init__(self, meanwhile):
        super().__init__(START_MS)
        self.meanwhile, self.seconds = meanwhile, 0

    def wait(self, ms, interrupt):
        super().wait(ms, interrupt)
        self.seconds += ms / 1000
        assert self.seconds < 1000
        self.meanwhile(self.seconds)


def stand_by(store, meanwhile, build=lambda ssc: totals(ssc, 5).toMemory(), **settings):
    """Run a standby to the end of the input. Returns the seconds that it waited."""
    with context(CHECKPOINT, options=store.options, **settings) as ssc:
        setClock(ssc, Scripted(meanwhile))
        setRunOptions(ssc, reset=launch.current.resets, standby=True)
        build(ssc)
        ssc.processAllAvailable()
    return jobOf(ssc).clock.seconds


def takings(store):
    return as_totals(Checkpoint(CHECKPOINT, store.options).state("takings"))


@pytest.fixture
def store():
    return Store()


@pytest.fixture
def primary(store):
    """On a manual clock, it gives a sign of life only when the test says so."""
    with context(CHECKPOINT, options=store.options) as ssc:
        totals(ssc, 5).toMemory()
        ssc.step()
        yield ssc
        jobOf(ssc).error, jobOf(ssc).error_seen = RuntimeError(), True


def renew(ssc):
    jobOf(ssc)._startup.heartbeat._renew()


def test_it_takes_over_only_after_the_primary_goes_quiet_and_the_primary_then_does_no_harm(store, primary):
    before = dict(store.files)

    def meanwhile(seconds):
        assert {name: data for name, data in store.files.items() if "/leases/" not in name} == before
        if seconds <= 200 and seconds % 25 == 0:
            renew(primary)

    assert stand_by(store, meanwhile) == 230
    with raises("DRIVER_FENCED"):
        primary.step()
    assert takings(store) == expected_totals(5)


def test_it_allows_the_primary_its_own_longer_setting(store, primary):
    assert stand_by(store, lambda seconds: None, takeover_after="6s") == 30


def test_it_takes_over_at_once_after_a_graceful_stop_and_where_nothing_has_run(store, primary):
    assert stand_by(store, lambda seconds: seconds == 3 and primary.stop()) == 3
    assert stand_by(fresh := Store(), lambda seconds: None) == 0
    assert takings(store) == takings(fresh) == expected_totals(5)


def test_it_ends_when_the_job_is_finished(store, primary):
    stand_by(store, lambda seconds: (primary.processAllAvailable(finish=True), primary.stop()))
    assert Checkpoint(CHECKPOINT, store.options).batches()["sealed"].tolist() == [False] * 5 + [True]


def test_time_in_which_storage_is_away_is_not_quiet_time(store, primary):
    def away(kind, path):
        raise ConnectionError

    def meanwhile(seconds):
        store.fault = away if 20 <= seconds < 900 else lambda kind, path: None

    assert stand_by(store, meanwhile) == 930


def test_of_two_standbys_one_takes_over_and_the_other_watches_it(store, primary):
    def rival_comes_first(kind, path):
        if kind == "create" and path.endswith("epochs/0000000002"):
            store.fault = lambda kind, path: None
            rival.step()

    def meanwhile(seconds):
        assert not any(name.endswith("epochs/0000000003") for name in store.files)
        if seconds == 50:
            rival.stop()

    with context(CHECKPOINT, options=store.options) as rival:
        totals(rival, 5).toMemory()
        store.fault = rival_comes_first
        assert stand_by(store, meanwhile) == 50
    assert takings(store) == expected_totals(5)


def test_one_that_could_not_go_on_says_so_at_once_and_leaves_the_primary_alone(store, primary):
    with raises("UNCLAIMED_STATE"):
        stand_by(store, lambda seconds: 1 / 0, lambda ssc: ssc.tableStream([pa.table({"other": [1]})]).toMemory())
    primary.step()


def test_columns_that_it_inferred_before_the_first_commit_are_checked_against_that_commit(store, tmp_path):
    def build(ssc):
        ssc.fileStream(tmp_path, "json").toMemory()

    (tmp_path / "a.json").write_text('{"n": 1}\n')
    with context(CHECKPOINT, options=store.options) as primary:
        build(primary)
        openJob(primary)
        (tmp_path / "a.json").write_text('{"n": 1.0, "more": null}\n')

        def first_commit(seconds):
            assert seconds == 1
            (tmp_path / "a.json").write_text('{"n": 1}\n')
            primary.processAllAvailable()

        with raises("INCOMPATIBLE_STATE", "infers other columns"):
            stand_by(store, first_commit, build)
        assert stand_by(store, lambda seconds: primary.stop(), build) == 1


def test_what_a_standby_cannot_do_is_refused(store, monkeypatch):
    with context(None) as ssc, raises("MISSING_CHECKPOINT"):
        totals(ssc, 1).toMemory()
        ssc.start(standby=True)
    monkeypatch.setattr(launch, "current", launch.LaunchOptions(resets=["takings"]))
    with raises("INVALID_ARGUMENT", "cannot take --reset"):
        stand_by(store, lambda seconds: None)


def test_on_the_real_clock_a_stuck_primary_gives_signs_and_an_idle_one_learns_that_it_is_superseded(tmp_path):
    def live(ssc, standby):
        setClock(ssc, Clock())
        jobOf(ssc).interval_ms = 10
        totals(ssc, 2).changes().foreachBatch(lambda frame, batch: go_on.wait())
        ssc.start(standby=standby)

    go_on, lease = threading.Event(), tmp_path / "leases/0000000001"
    with context(tmp_path, takeover_after="60ms") as primary:
        live(primary, standby=False)
        with context(tmp_path, takeover_after="1h") as standby:
            live(standby, standby=True)
            eventually(lambda: lease.exists() and int(lease.read_bytes() or 0) > 3)
            eventually(lambda: jobOf(standby).standing_by and "epoch 1" in jobOf(standby).waiting)
        go_on.set()
        assert driverOf(standby) is None and len(list((tmp_path / "epochs").iterdir())) == 1
        eventually(lambda: jobOf(primary).totals.batches == 2)
        (tmp_path / "epochs/0000000002").touch()
        with raises("DRIVER_FENCED"):
            primary.awaitTermination()
