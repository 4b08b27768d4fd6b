"""`dstream run --ui`."""

import contextlib
from collections.abc import Iterator, Sequence

from dstream.core.messages import log
from dstream.driver.job import Job
from dstream.ui.page.server import Page
from dstream.ui.watch import Watch


@contextlib.contextmanager
def serve(address: str, jobs: Sequence[Job]) -> Iterator[Page]:
    """Serve the page of `jobs`, a list that grows as the script makes contexts."""
    with Page(address, lambda: Watch.of(*jobs)) as page:
        log.info("the page is at %s", page.url)
        yield page
