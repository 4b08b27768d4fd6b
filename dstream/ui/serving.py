"""The pages that a program serves itself. Contexts that ask for the same port share its page."""

from dstream.driver.job import Job
from dstream.ui.page.server import Page, parse_address
from dstream.ui.watch import Watch

_served: dict[tuple[str, int], tuple[Page, list[Job]]] = {}


def serve(job: Job, address: str | int) -> Page:
    """Show `job` on the page at `address`. It takes the place of jobs there that have ended."""
    page, jobs = _served.get(parse_address(address), (None, []))
    if page is None or not page.is_open:
        jobs = []
        page = Page(address, lambda: Watch.of(*jobs))
        _served[page.address] = page, jobs
    jobs[:] = [*(other for other in jobs if other is not job and not other.ended.is_set()), job]
    return page
