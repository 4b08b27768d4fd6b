"""A driver's background work, interleaved with its batches by seed, one storage request at a time."""

import threading

from dstream.driver.background import Background

THREAD = "simulated"


class Interleaved(Background):
    """Each piece of work has a thread, which runs only while the driver's own thread waits in `switch`."""

    def __init__(self, rng, fired, renews):
        self.rng, self.fired, self.pace = rng, fired, rng.choice([0.03, 0.3, 0.8])
        self.renews = renews
        self.works, self.repeated, self.running = [], [], None

    def submit(self, work):
        self.works.append(_Work(self, work))
        return self.works[-1]

    def every(self, ms, method, until):
        if self.renews and method.__name__ == "_renew":  # The other one only reports how much real time has passed.
            self.repeated.append((method, until))

    def switch(self):
        """Before each request, on any of these threads."""
        assert threading.current_thread().name == THREAD, "a thread that the simulation does not control made a request"
        if self.running:
            self.running.hand_back()
            return
        for method, until in self.repeated:
            if not until.is_set() and self.rng.random() < 0.02:
                self.fired["lease renewed"] += 1
                self.submit(method)
        while self.works and self.rng.random() < self.pace:
            self.fired["background request"] += 1
            self.rng.choice(self.works).advance()

    def finish(self):
        while self.works:
            self.works[0].advance()


class _Work:
    def __init__(self, owner, work):
        self.owner, self.error = owner, None
        self.turn, self.handed_back = threading.Semaphore(0), threading.Semaphore(0)
        threading.Thread(target=self._main, args=[work], name=THREAD, daemon=True).start()

    def advance(self):
        self.owner.running = self
        self.turn.release()
        self.handed_back.acquire()
        self.owner.running = None

    def hand_back(self):
        self.handed_back.release()
        self.turn.acquire()

    def done(self):
        return self not in self.owner.works

    def result(self, timeout=None):
        while not self.done():
            self.owner.rng.choice(self.owner.works).advance()
        if self.error:
            raise self.error

    def _main(self, work):
        self.turn.acquire()
        try:
            work()
        except BaseException as error:
            self.error = error
        self.owner.works.remove(self)
        self.handed_back.release()
