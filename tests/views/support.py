"""A client for the page, a front end for a real kernel, and texts that must never be obeyed or shown."""

import http.client
import json
import queue
import time
from collections import defaultdict

HOSTILE = "<script>window.pwned=1</script><img src=x onerror=window.pwned=1>"
PASSWORD = "correct-horse-9"


def eventually(condition, seconds=120):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return value


def fetch(page, path, method="GET", **headers):
    """The response, with its `text`."""
    connection = http.client.HTTPConnection(*page.address, timeout=120)
    try:
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        return response
    finally:
        connection.close()


def details(page):
    return json.loads(fetch(page, "/api/jobs").text)["jobs"]


class FrontEnd:
    """Keeps each cell's outputs as a notebook would, updates to displays included."""

    def __init__(self, manager, client):
        self.manager, self._client = manager, client
        self._outputs, self._cells, self._done = defaultdict(list), {}, set()

    def send(self, cell, code, with_id=True):
        message = self._client.session.msg(
            "execute_request",
            {"code": code, "silent": False, "stop_on_error": False},
            metadata={"cellId": cell} if with_id else {},
        )
        self._client.shell_channel.send(message)
        self._cells[cell] = message["header"]["msg_id"]

    def finish(self, cell):
        eventually(lambda: self._listen() or self._cells[cell] in self._done)
        return self.text(cell)

    def run(self, cell, code, with_id=True):
        self.send(cell, code, with_id)
        return self.finish(cell)

    def value(self, expression):
        return self.run("scratch", f"print({expression})").strip()

    def outputs(self, cell):
        self._listen()
        return self._outputs[self._cells[cell]]

    def text(self, cell, kind="text/plain"):
        return "\n".join(output["data"].get(kind, "") for output in self.outputs(cell))

    def shows(self, cell, text, kind="text/plain"):
        try:
            eventually(lambda: text in self.text(cell, kind))
        except AssertionError:
            raise AssertionError(f"{text!r} never appeared in: {self.text(cell)[-2000:]}") from None
        return self.text(cell, kind)

    def _listen(self):
        while True:
            try:
                message = self._client.get_iopub_msg(timeout=0.01)
            except queue.Empty:
                return
            kind, content, run = message["msg_type"], message["content"], message["parent_header"].get("msg_id")
            if kind == "status" and content["execution_state"] == "idle":
                self._done.add(run)
            elif kind in ("stream", "error"):
                text = content["text"] if kind == "stream" else "\n".join(content["traceback"])
                self._outputs[run].append({"data": {"text/plain": text}})
            elif kind in ("display_data", "execute_result"):
                self._outputs[run].append(content)
            elif kind == "update_display_data":
                for output in (output for outputs in self._outputs.values() for output in outputs):
                    if output.get("transient") == content["transient"]:
                        output.update(content)
