"""Catch stolen cards with a state machine for each card, on made-up payments.

A thief tries a card with a tiny payment, and then spends. So a tiny payment puts a card under watch for ten minutes,
a large payment in that time blocks it, and a block lasts an hour. Timers end both the watch and the block.

dstream run examples/fraud.py --checkpoint ckpt --finish -- alerts
"""

import sys

import numpy as np
import pandas as pd

from dstream import StreamingContext

TINY, LARGE = 1.00, 500.00
WATCH, BLOCK = "10m", "1h"


class Card:
    """The state is `None`, "watched" or "blocked". `clear()` cancels the timer of the state that is left."""

    def process(self, card, payments, state):
        alerts = []
        for amount in payments["amount"]:
            if state.value == "blocked":
                alerts.append(("declined", amount))
            elif state.value == "watched" and amount >= LARGE:
                self.enter(state, "blocked", BLOCK)
                alerts.append(("blocked", amount))
            elif amount < TINY:
                self.enter(state, "watched", WATCH)
        return self.report(card, state.eventTime, alerts)

    def onTimer(self, card, time, state):
        alerts = [("released", None)] if state.value == "blocked" else []
        state.clear()
        return self.report(card, time, alerts)

    def enter(self, state, name, duration):
        state.clear()
        state.value = name
        state.setTimer(duration)

    def report(self, card, time, alerts):
        return pd.DataFrame(alerts, columns=["event", "amount"]).assign(card=card, time=time) if alerts else None


def make_payments(cards=200, count=3000, thefts=12, seed=7):
    """A day of payments, in the order in which they arrive: each up to two minutes after it was made."""
    rng = np.random.default_rng(seed)
    card, second = rng.integers(cards, size=count), rng.integers(86_400, size=count)
    amount = rng.lognormal(3.2, 1.7, count).round(2)
    stolen, start = rng.choice(cards, thefts, replace=False), rng.integers(80_000, size=thefts)
    for after, spent in [(0, 0.50), (45, 899.00), (600, 1250.00)]:
        card, second = np.append(card, stolen), np.append(second, start + after)
        amount = np.append(amount, np.full(thefts, spent))
    time = pd.Timestamp("2024-05-01") + pd.to_timedelta(second, unit="s")
    payments = pd.DataFrame({"card": card, "time": time, "amount": amount})
    return payments.iloc[np.argsort(second + rng.integers(120, size=len(second)), kind="stable")]


if __name__ == "__main__":
    folder, payments = sys.argv[1], make_payments()

    ssc = StreamingContext(batchDuration="1s")
    (
        ssc.tableStream([payments.iloc[start : start + 500] for start in range(0, len(payments), 500)])
        .withWatermark("time", "2m")
        .groupBy("card")
        .process(Card(), "card bigint, time timestamp, event varchar, amount double")
        .named("cards")
        .toFiles(folder)
    )
    ssc.start()
    ssc.awaitTermination()

    print(pd.read_parquet(folder).sort_values(["time", "card"]).to_string(index=False))
