"""Each fault strikes, and returns once it is over. The job must then go on by itself."""

import time

from tests.chaos.deployment import READ_TIMEOUT_SECONDS


def driver_killed_and_restarted(site, rng):
    site.remove(site.primary()).kill()
    restarted = site.start_driver()
    site.until("the restart", lambda: restarted.said("resumes after") or not restarted.alive)


def driver_killed_for_a_standby(site, rng):
    [standby] = site.standbys()
    site.remove(site.primary()).kill()
    site.until("the takeover", lambda: standby.said("has been quiet"), supervise=False)


def driver_paused_past_a_takeover(site, rng):
    [standby], primary = site.standbys(), site.primary()
    with primary.paused():
        site.until("the takeover", lambda: standby.said("has been quiet"))
        site.until_commits(rng.choice([0, 1, 1, 4]))  # By then, what it was working on may have been cleaned.
    site.until("the woken driver to stop", lambda: not primary.alive)


def driver_stopped_for_a_standby(site, rng):
    [standby], primary = site.standbys(), site.remove(site.primary())
    primary.popen.terminate()
    site.until("the handover", lambda: not primary.alive and standby.said("takes over"), supervise=False)
    assert primary.popen.returncode == 0, primary.log.read_text()


def worker_killed(site, rng):
    rng.choice(site.workers).kill()
    site.until_commits(2, supervise=len(site.workers) == 1)  # The first may have needed no more tasks.


def all_workers_killed(site, rng):
    for worker in site.workers:
        worker.kill()
    time.sleep(rng.uniform(0, 5))


def worker_paused(site, rng):
    with rng.choice(site.workers).paused():
        if len(site.workers) > 1:
            site.until_commits(2)
        else:
            time.sleep(rng.uniform(2, 10))


def scheduler_killed(site, rng):
    site.scheduler.kill()
    time.sleep(rng.uniform(0, 5))
    site.start_scheduler()
    for worker in site.workers:  # Dask's workers end with their scheduler, but take their time over it.
        worker.kill()


def scheduler_paused(site, rng):
    with site.scheduler.paused():
        time.sleep(rng.choice([2, 5, 25]))


def minio_killed(site, rng):
    site.minio.kill()
    time.sleep(rng.uniform(2, 10))
    site.start_minio()


def minio_paused(site, rng):
    with site.minio.paused():
        time.sleep(rng.choice([0.5, 1.5, 4]) * READ_TIMEOUT_SECONDS)


def minio_and_driver_killed(site, rng):
    primary = site.remove(site.primary())
    site.minio.kill()
    time.sleep(rng.uniform(0, 3))
    primary.kill()
    restarted = site.start_driver()
    time.sleep(rng.uniform(3, 8))
    site.start_minio()
    site.until("the restart", lambda: restarted.said("resumes after") or not restarted.alive)


def rescaled(site, rng):
    site.worker_count = rng.choice([count for count in (1, 2, 3) if count != site.worker_count])
    site.partitions = rng.choice([count for count in (1, 2, 3, 5) if count != site.partitions])
    for worker in site.workers[site.worker_count :]:
        worker.popen.terminate()
    old = site.primary()
    site.start_driver()  # As in a rolling update, the old one is still at work.
    site.until("the old driver to stop", lambda: not old.alive)


NEED_A_STANDBY = [driver_killed_for_a_standby, driver_paused_past_a_takeover, driver_stopped_for_a_standby]
FAULTS = [
    *(driver_killed_and_restarted, driver_killed_for_a_standby, driver_paused_past_a_takeover),
    *(driver_stopped_for_a_standby, worker_killed, all_workers_killed, worker_paused, scheduler_killed),
    *(scheduler_paused, minio_killed, minio_paused, minio_and_driver_killed, rescaled),
]
