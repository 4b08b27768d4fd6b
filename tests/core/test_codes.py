"""Error codes: how they travel and show, and that the source, the catalog and the manual agree on them."""

import ast
import pickle
import re
import traceback
from pathlib import Path

import pytest

import dstream
from dstream import DaskContext, DStreamError, StreamingContext, Unavailable
from dstream.core import codes, errors
from tests.errors import raises

PACKAGE = Path(dstream.__file__).parent
CLASSES = {name for name, kind in vars(errors).items() if isinstance(kind, type) and issubclass(kind, DStreamError)}


@pytest.fixture(scope="module")
def source():
    """Every syntax node of the package outside the catalog, with its file."""
    files = [path for path in PACKAGE.rglob("*.py") if path != Path(codes.__file__)]
    return [(path, node) for path in files for node in ast.walk(ast.parse(path.read_text()))]


def named_in(node):
    return getattr(node, "id", None) or getattr(node, "attr", None)


def default_code(definition):
    assigned = {named_in(line.targets[0]): line.value for line in definition.body if isinstance(line, ast.Assign)}
    return assigned["code"].value if "code" in assigned else None


def test_every_error_is_made_with_a_code(source):
    uncoded = [
        f"{path}:{node.lineno}"
        for path, node in source
        if isinstance(node, ast.Call) and named_in(node.func) in CLASSES and path != Path(errors.__file__)
        if "code" not in {keyword.arg for keyword in node.keywords}
    ]
    assert not uncoded


def test_every_error_class_has_a_default_code(source):
    for _, node in source:
        if isinstance(node, ast.ClassDef) and CLASSES & set(map(named_in, node.bases)):
            assert default_code(node) in codes.CATALOG, node.name


def test_every_code_is_used(source):
    called = {node.attr for _, node in source if isinstance(node, ast.Attribute) and named_in(node.value) == "codes"}
    defaults = {default_code(node) for _, node in source if isinstance(node, ast.ClassDef)}
    assert not codes.CATALOG.keys() - called - defaults


def test_the_manual_lists_the_catalog():
    page = (Path(__file__).parents[2] / "docs" / "errors.md").read_text()
    listed = [
        (section.split()[0], *row)
        for section in page.split("\n### ")[1:]
        for row in re.findall(r"^\| `(\w+)` \| (.+) \| .+ \|$", section, re.MULTILINE)
    ]
    assert listed == [(code.kind.__name__, name, code.meaning) for name, code in codes.CATALOG.items()]


def test_a_code_survives_pickling_and_shows_once_in_a_traceback():
    for name, code in codes.CATALOG.items():
        error = pickle.loads(pickle.dumps(code("cause", "remedy")))
        assert (type(error), error.code, str(error)) == (code.kind, name, "cause\n  remedy")
        assert "".join(traceback.format_exception(error)).endswith(f": cause\n  remedy\n  Error code: {name}\n")


def test_a_constructor_gives_the_default_code_of_its_class():
    for name in CLASSES:
        error = getattr(errors, name)("down")
        assert str(error) == "down" and codes.CATALOG[error.code].kind is type(error)
    assert Unavailable("down", code="API_DOWN").code == "API_DOWN"


def test_a_code_comes_back_from_a_task(master):
    with DaskContext(master) as sc, raises("PARTITION_MISMATCH"):
        sc.parallelize([1, 2], 1).zip(sc.parallelize([1], 1)).collect()


def test_a_failed_batch_shows_the_code_of_its_cause():
    ssc = StreamingContext()
    ssc.queueStream([[0]]).map(lambda n: 1 / n).pprint()
    assert ssc.status()["error_code"] is None
    with raises("BATCH_FAILED", cause="USER_CODE_FAILED"):
        ssc.processAllAvailable()
    assert ssc.status()["error_code"] == "BATCH_FAILED"
    assert ssc.status()["failure"].endswith("\n  Error code: BATCH_FAILED, caused by USER_CODE_FAILED")
