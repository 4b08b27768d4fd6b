"""Secrets are masked under all their usual names, and in what Python prints for an uncaught error."""

import os
import subprocess
import sys
import textwrap

import pytest

from dstream.core import secrets

pytestmark = pytest.mark.usefixtures("nothing_declared")


@pytest.mark.parametrize(
    "text",
    [
        "{'Authorization': 'Basic Zq7dummy'}",
        '{"Authorization": f"Basic Zq7dummy"}',
        "Proxy-Authorization: Digest Zq7dummy",
        "sent Bearer Zq7dummy",
        "Cookie: a=b; id=Zq7dummy",
        "get(url, cookies='Zq7dummy')",
        "X-Api-Key: Zq7dummy",
        "{'api key': 'Zq7dummy'}",
        "connect(passphrase='Zq7dummy')",
        "DB_PASS=Zq7dummy",
        "https://host/feed?auth=Zq7dummy&page=2",
        "https://host/feed?jwt=Zq7dummy",
        "secret_key = b'Zq7dummy'",
        "[('Authorization', 'Basic Zq7dummy')]",
        "[(b'host', b'h'), (b'cookie', b'id=Zq7dummy')]",
        '[["Accept", "*"], ["X-Session-Token", "Zq7dummy"]]',
        'request.add_header("Authorization", "Basic Zq7dummy")',
        "Command '['mysql', '--password', 'Zq7dummy']' returned 1",
        "['tool','--db-password','Zq7dummy x']",
        "tool --api-key Zq7dummy --verbose",
    ],
)
def test_text_that_marks_a_secret(text):
    assert "Zq7dummy" not in secrets.scrub(text)


@pytest.mark.parametrize(
    "text",
    [
        "author='Ann'",
        "passengers=12",
        "the bearer of bad news",
        "bypass=True",
        "select('token', 'n')",
        "columns ['token', 'n']",
        "mysql --password --host db",
        "--max-tokens 5",
        "authorization failed",
    ],
)
def test_text_that_only_looks_like_it(text):
    assert secrets.scrub(text) == text


@pytest.mark.parametrize("name", ["Authorization", "passphrase", "Cookie", "sasl.jaas.config", "basic.auth.user.info"])
def test_an_option_is_masked_wherever_it_appears(name):
    secrets.declare(options={"client_kwargs": {"headers": {name: "Bearer Zq7dummy"}}})
    assert secrets.scrub("refused Zq7dummy.") == "refused ***."


@pytest.mark.slow
def test_uncaught_errors_under_plain_python(tmp_path):
    script = """
        import os, threading
        from dstream import StreamingContext

        def connect(url):
            raise ConnectionError(f"no answer from {url} to {os.environ['SERVICE_TOKEN']}")

        def work(row=None):
            try:
                connect("postgresql://me:Zq7dummy@db/shop")
            except ConnectionError as error:
                raise RuntimeError("gave up") from error

        class Closing:
            __del__ = work

        Closing()
        threading.Thread(target=work).start()
        with StreamingContext() as ssc:
            ssc.queueStream([[1]]).map(work).pprint()
            ssc.step()
    """
    (tmp_path / "job.py").write_text(textwrap.dedent(script))
    environment = os.environ | {"SERVICE_TOKEN": "Xk2dummy"}
    ended = subprocess.run([sys.executable, "job.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert ended.returncode == 1 and "dummy" not in ended.stderr
    for shown in ("Exception ignored", "Exception in thread", "BatchFailed", 'connect("postgresql://me:***@db/shop")'):
        assert shown in ended.stderr
