"""The URL example against brute force."""

import json
import random
import runpy
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest

from dstream.testing import setClock
from tests.cli.support import EXAMPLES, dstream
from tests.kafka.conftest import apache  # noqa: F401
from tests.stores import places
from tests.stores.places import context
from tests.stores.test_databases import Outage

EXAMPLE = runpy.run_path(str(EXAMPLES / "top_urls.py"))
START, DELAY = datetime(2025, 3, 1, tzinfo=UTC), timedelta(minutes=10)


def make_posts(rng, day):
    """Times, the URLs in each post, and its line. The URLs in fashion change, so old ones die out."""
    for minute in sorted(rng.sample(range(1440), 25)):
        urls = [f"https://example.com/{day + int(rng.expovariate(0.2))}?a=b" for _ in range(rng.randrange(4))]
        text = "".join(rng.choice(["see {}. ", "({}) ", "{} and {}, "]).format(url, url) for url in urls)
        time = START + timedelta(days=day, minutes=minute)
        yield time, set(urls), json.dumps({"time": time.isoformat(), "text": text})


def check(place, posts, watermark):
    """A post counts until the watermark is 7 days past the end of its hour."""
    live = [urls for time, urls, _ in posts if time.replace(minute=0) + timedelta(days=7, hours=1) > watermark]
    counts = Counter(url for urls in live for url in urls)
    assert sorted(tuple(row.values()) for row in place.read("url_counts")) == sorted(counts.items())
    best = sorted(counts.items(), key=lambda item: (-item[1], item[0]))[:10]
    assert sorted(tuple(row.values()) for row in place.read("top_urls")) == [(at + 1, *b) for at, b in enumerate(best)]
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("source", ["files", "kafka"])
def test_after_restarts_a_rescale_and_an_outage(source, postgres, postgres_server, tmp_path, request, caplog):
    rng, posts, clock = random.Random(7), [], Outage(0, postgres_server)
    (tmp_path / "posts").mkdir()
    broker = request.getfixturevalue("apache") if source == "kafka" else None
    topic = broker and broker.topic(partitions=1)

    def start(partitions):
        ssc = context(tmp_path, partitions=partitions)
        setClock(ssc, clock)
        if broker:
            stream = ssc.kafkaStream(broker.servers, topic, "json", EXAMPLE["POST"])
        else:
            stream = ssc.fileStream(tmp_path / "posts", "json", EXAMPLE["POST"])
        EXAMPLE["count_urls"](stream, f"{postgres.url}?options=-csearch_path%3D{postgres.schema}")
        return ssc

    def advance(ssc, day, new=()):
        clock.time_ms = int((START + timedelta(days=day + 1, minutes=30)).timestamp() * 1000)
        posts.extend(new)
        if new and broker:
            broker.send(topic, [line for *_, line in new])
        elif new:
            (tmp_path / f"posts/{day}.json").write_text("".join(f"{line}\n" for *_, line in new))
        ssc.processAllAvailable()
        return check(postgres, posts, datetime.fromtimestamp(clock.time_ms / 1000, UTC) - DELAY)

    for days, partitions in [(range(4), 1), (range(4, 9), 3), (range(9, 12), 2)]:
        with start(partitions) as ssc:
            for day in days:
                if day in (6, 9):
                    clock.begin()
                new = list(make_posts(rng, day))
                # The day's last post is in the watermark's hour, so that it matters not which of the two is ahead.
                last = START + timedelta(days=day + 1, minutes=20)
                counts = advance(ssc, day, [*new, (last, set(), json.dumps({"time": last.isoformat(), "text": ""}))])
    assert "is not available" in caplog.text
    assert len(counts) > 10
    assert {url for _, urls, _ in posts for url in urls} - set(counts), "no URL has expired"
    with start(1) as ssc:  # Nobody posts any more.
        assert 0 < len(advance(ssc, 16)) < len(counts)
        assert not advance(ssc, 19)


@pytest.mark.slow
def test_as_a_command(tmp_path):
    now = datetime.now(UTC)
    posts = [(now, {"https://example.com/a"}, json.dumps({"time": now.isoformat(), "text": "https://example.com/a!"}))]
    (tmp_path / "posts").mkdir()
    (tmp_path / "posts/1.json").write_text(f"{posts[0][2]}\n")
    dstream(tmp_path, "run", EXAMPLES / "top_urls.py", "--checkpoint", "ckpt", "--until-idle", "--", "posts", "urls.db")
    assert check(places.Sqlite(str(tmp_path / "urls.db")), posts, now)
