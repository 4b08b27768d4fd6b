"""A deterministic world for the real driver: its clock, storage, ids and executor all follow from one seed.

Each driver is a thread, but only one runs at a time, and they change over only at storage requests. There, a driver
may crash, lose the request or its reply, find the disk full, or be paused while a newer driver starts. A request that
seemed lost may arrive later. Some drivers start as standbys.
"""

import collections
import contextlib
import errno
import random
import threading
from dataclasses import dataclass, field

import fsspec

from dstream import DaskContext, StreamingContext, Superseded, Unavailable
from dstream.core.task import batch_of
from dstream.state.cache import CACHE
from dstream.testing import ManualClock, jobOf, setClock, setRunOptions
from tests.simulation.background import THREAD, Interleaved
from tests.simulation.disk import Disk
from tests.simulation.executor import CountedIds, Unreliable

fsspec.register_implementation("sim", Disk, clobber=True)

CHECKPOINT = "sim://store/checkpoint"

_MOST_DRIVERS = 40


class Crash(BaseException):
    """The process is gone."""


class Outage(ConnectionError):
    """A request, or its reply, was lost."""


@dataclass(frozen=True)
class Faults:
    """The chance of each fault at a write, until `budget` of them have fired.

    `duel` is the chance of a pause just before a plan, pre-commit or commit is created, where drivers race.
    `full` is the chance that the disk fills, which fails the next few writes of any driver.
    `crashes_at` holds, for the first drivers in turn, a place to crash: 2n is before its write n, and 2n + 1 after.
    """

    crash: float = 0
    outage: float = 0
    pause: float = 0
    duel: float = 0
    twice: float = 0
    budget: int = 0
    crashes_at: tuple = ()
    full: float = 0

    @classmethod
    def drawn(cls, rng):
        """Each seed leaves some kinds of fault out, so that the others meet more often."""
        crash, outage, pause = (rng.choice([0, 0.01, 0.04]) for _ in range(3))
        duel = rng.choice([0, 0.1, 0.4])
        return cls(
            crash, outage, pause, duel, rng.choice([0, 0.03, 0.1]), rng.randint(2, 12), (), rng.choice([0, 0.05])
        )


@dataclass
class World:
    """Runs `job` under faults until some driver has finished it and every paused one has woken.

    Unless `strict`, a driver that has been paused may end with any error, so that only real harm counts.
    """

    job: object
    seed: int
    faults: Faults = None
    strict: bool = True
    files: dict = field(default_factory=dict)
    fired: collections.Counter = field(default_factory=collections.Counter)

    def run(self):
        self.rng, self.ids, self.clock = random.Random(self.seed), CountedIds(), ManualClock(1_700_000_000_000)
        self.faults = self.faults or Faults.drawn(self.rng)
        self.budget, self.processes, self.handed_back = self.faults.budget, [], threading.Semaphore(0)
        self.on_the_way, self.refusals = [], 0
        try:
            while (process := self._next_process()) is not None:
                CACHE.clear()  # Each process has its own.
                process.turn.release()
                self.handed_back.acquire()
                if process.failure and (self.strict or not process.overtaken):
                    raise AssertionError(f"seed {self.seed}: a driver failed: {process.failure!r}") from process.failure
        finally:
            for process in (process for process in self.processes if not process.ended):
                process.crashed = True
                process.turn.release()
                self.handed_back.acquire()
            CACHE.clear()
        return self

    def fires(self, fault, chance):
        if self.budget and self.rng.random() < chance:
            self.budget -= 1
            self.fired[fault] += 1
            return True
        return False

    def deliver_late(self):
        if self.on_the_way and self.rng.random() < 0.1:
            self.fired["late request"] += 1
            with contextlib.suppress(FileExistsError):
                self.on_the_way.pop(0)()

    def refuse_if_full(self):
        if not self.refusals and self.fires("full disk", self.faults.full):
            self.refusals = self.rng.randint(1, 4)
        if self.refusals:
            self.refusals -= 1
            raise OSError(errno.ENOSPC, "No space left on device")

    def _next_process(self):
        paused = [process for process in self.processes if not process.ended]
        newest = self.processes[-1] if self.processes else None
        if paused and (self.rng.random() < 0.5 or any(process.finished for process in self.processes)):
            woken = self.rng.choice(paused)
            self.fired["older driver woke"] += woken is not newest
            return woken
        if any(process.finished for process in self.processes):
            return None
        assert len(self.processes) < _MOST_DRIVERS, f"seed {self.seed}: the job never finishes"
        self.clock.time_ms += self.rng.choice([0, 700, -3000])
        self.processes.append(_Process(self, len(self.processes)))
        return self.processes[-1]


def _is_uncommitted(files, path):
    commits = [int(name.rpartition("/")[2]) for name in files if "/commits/" in name]
    return (batch_of(path) or 0) > max(commits, default=0)


class _Process:
    """One run of the job's script."""

    def __init__(self, world, number):
        self.world, self.turn = world, threading.Semaphore(0)
        self.crash_at = (*world.faults.crashes_at, None)[min(number, len(world.faults.crashes_at))]
        self.places, self.background = 0, Interleaved(world.rng, world.fired, renews=world.faults.budget > 0)
        self.crashed = self.ended = self.finished = self.overtaken = self.impatient = False
        self.failure = None
        threading.Thread(target=self._main, name=THREAD, daemon=True).start()

    def _main(self):
        self.turn.acquire()
        try:
            self._script()
            self.finished = True
        except (Crash, Superseded):
            pass
        except BaseException as error:
            # Only a job that is told not to wait may give up for an outage. It is then started again.
            if not (isinstance(error, Unavailable) and self.impatient):
                self.failure = error
        self.background.finish()
        self.ended = True
        self.world.handed_back.release()

    def _script(self):
        world, rng = self.world, self.world.rng
        options = {"files": world.files, "request": self._request}
        conf = {"dstream.retain": rng.choice([1, 1, 2, 5]), "dstream.inline-merge-size": 1}
        self.impatient = rng.random() < 0.2
        conf |= {"dstream.outage-timeout": 0 if self.impatient else "1h", "dstream.takeover-after": "6s"}
        sc = DaskContext(Unreliable(rng, world.ids, world.faults.twice, world.fired), conf=conf)
        ssc = StreamingContext(sc, checkpoint=CHECKPOINT, partitions=rng.randint(1, 3), storageOptions=options)
        setClock(ssc, world.clock)
        jobOf(ssc).background = self.background
        setRunOptions(ssc, standby=bool(world.faults.budget) and rng.random() < 0.3)
        world.fired["standby"] += jobOf(ssc).launch.standby
        jobOf(ssc).on_open.append(lambda driver: setattr(driver.cleaner, "every", rng.choice([1, 1, 3])))
        world.job.build(ssc, options, rng)
        ssc.processAllAvailable(finish=True)
        ssc.stop()

    def _request(self, kind, path, act):
        world, writes = self.world, kind != "read"
        self.background.switch()
        # Faults gather around the log, where the rules are at work.
        weight = 4 if kind == "create" else 1 if writes else 0.3
        races = (kind == "create" and "/epochs/" not in path) or (writes and "/precommits/" in path)
        self._between(writes, weight, world.faults.duel if races else 0)
        world.deliver_late()
        if writes and kind != "delete":
            world.refuse_if_full()
        may_be_late = kind == "create" and ("/plans/" in path or "/commits/" in path)
        if world.fires("lost request", world.faults.outage * weight * (2 if may_be_late else 0.5)):
            world.on_the_way += [act] * may_be_late
            raise Outage(path)
        world.fired["aborted file deleted"] += kind == "delete" and _is_uncommitted(world.files, path)
        result = act()
        self._between(writes, weight)
        if writes and world.fires("lost reply", world.faults.outage * weight):
            if kind == "create" and world.rng.random() < 0.5:
                act()  # The client library tries again, and meets its own first try.
            raise Outage(path)
        return result

    def _between(self, writes, weight, duel=0):
        world = self.world
        if not self.crashed and world.fires("pause", world.faults.pause * weight / 2 + duel):
            self.overtaken = True
            world.handed_back.release()
            self.turn.acquire()
        if writes and not self.crashed:
            self.crashed = world.fires("crash", world.faults.crash * weight / 2)
            if self.places == self.crash_at:
                self.crashed = True
                world.fired["crash"] += 1
            self.places += 1
        if self.crashed:
            raise Crash
