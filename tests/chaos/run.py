"""One fault after another, each while a batch is under way, and then the comparison with one-shot SQL."""

import contextlib
import random
import time

from tests.chaos.deployment import Deployment
from tests.chaos.faults import NEED_A_STANDBY


def survive(faults, folder, minio_program, seed, tell=print):
    """Returns the number of rows in each output. Raises `AssertionError` if the job stops, hangs or is wrong."""
    rng = random.Random(seed)
    with contextlib.closing(Deployment(folder, minio_program, seed)) as site:
        site.start()
        site.until_commits()
        for number, fault in enumerate(faults, 1):
            batch = _await_a_batch_under_way(site, rng, fault in NEED_A_STANDBY)
            began = time.monotonic()
            fault(site, rng)
            site.until_commits()
            tell(
                f"{number:3}. {fault.__name__.replace('_', ' ')}, with batch {batch} planned and not committed; "
                f"batch {site.committed} was committed {time.monotonic() - began:.0f} s later"
            )
        site.finish()
        counts = site.orders.check(site.options)
        tell(f"{len(faults)} faults, {site.orders.files} files, and output equal to one-shot SQL: {counts}")
        return counts


def _await_a_batch_under_way(site, rng, with_standby):
    """Looks come at random moments, so a fault meets any step from the plan to the commit."""
    while True:
        site.until("all workers and drivers", lambda: site.is_whole(with_standby))
        time.sleep(rng.uniform(0, 0.5))
        site.look()
        if site.planned > site.committed:
            return site.planned
