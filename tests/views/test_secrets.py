import logging

import pytest

from dstream.core import secrets
from dstream.core.messages import log
from dstream.core.storage import Storage

pytestmark = pytest.mark.usefixtures("nothing_declared")


@pytest.mark.parametrize(
    "text",
    [
        'connect("postgresql://me:hunter2@db:5432/shop")',
        "postgresql+psycopg://me:p@ss:hunter2@db/shop",
        "postgresql://me:a/hunter2@db/shop",
        "redis://:hunter2@cache",
        "host=db password=hunter2 user=me",
        "https://store/data?sv=1&sig=hunter2&se=2",
        "https://store/data?X-Amz-Signature=hunter2",
        "connect(user='me', password='two words hunter2')",
        'PASSWORD = "hunter2"',
        '{"sasl.password": "hunter2"}',
        "storageOptions={'secret': 'hunter2'}",
        'os.environ["AWS_SECRET_ACCESS_KEY"] = "hunter2"',
        "AccountName=me;AccountKey=hunter2==;",
    ],
)
def test_a_secret_is_known_by_the_text_around_it(text):
    masked = secrets.scrub(text)
    assert "hunter2" not in masked and "***" in masked
    assert secrets.scrub(masked) == masked


@pytest.mark.parametrize(
    "text",
    ["tcp://127.0.0.1:8786/a@b", "unexpected token: 'x'", "password authentication failed", 'toKafka(key="user")'],
)
def test_other_text_is_left_alone(text):
    assert secrets.scrub(text) == text


def test_a_declared_secret_is_masked_anywhere_in_either_spelling():
    secrets.declare(
        "postgresql://me:hun%2Fter2@db", {"key": "AKIA123", "client_kwargs": {"token": "t0k3n"}, "a": "mine"}
    )
    assert secrets.scrub("hun%2Fter2 hun/ter2 AKIA123 t0k3n mine") == "*** *** *** *** mine"


def test_masking_does_not_give_away_a_password_that_is_part_of_a_word():
    secrets.declare("postgresql://me:postgres@db")
    assert secrets.scrub("postgresql://me:postgres@db") == "postgresql://me:***@db"


def test_a_storage_key_never_reaches_a_log_handler(caplog):
    Storage("memory://keys", {"key": "AKIA456"})
    with caplog.at_level(logging.INFO, "dstream"):
        log.warning("refused: %s", ValueError("no such key as AKIA456"))
    assert caplog.messages == ["refused: no such key as ***"]


def test_a_logged_traceback_is_masked(caplog):
    try:
        raise OSError("redis://:hunter2@cache")
    except OSError:
        log.exception("a listener failed")
    assert "redis://:***@cache" in caplog.text and "hunter2" not in caplog.text


@pytest.mark.parametrize("unit", ["://a:", "://", 'token="', "a"])
def test_a_long_row_with_no_secret_is_kept_whole(unit):
    text = unit * 20_000 + "\nthe end"
    assert secrets.scrub(text).endswith("\nthe end")
