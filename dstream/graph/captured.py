"""The values that users' functions capture: closures, defaults, globals, partial arguments and objects' attributes.

They are described by text that is the same in every process, and sorted by how freely a checkpoint may hold a trace of
them. What the job's source does not spell out has come from somewhere else, and could be a password.
"""

import contextlib
import copyreg
import dis
import enum
import functools
import hashlib
import os
import re
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus

import numpy as np
import pyarrow as pa

from dstream.core import pickles, secrets, sources
from dstream.core.ordering import inputs_first
from dstream.core.secrets import scrub
from dstream.core.storage import redact
from dstream.execution.accumulators import Accumulator
from dstream.execution.broadcast import Broadcast
from dstream.execution.dataset import Leaf
from dstream.execution.functions import captured_by, code_digest
from dstream.graph.nodes import Node
from dstream.rdd.rdd import RDD

_JOB_PACKAGES = tuple(f"dstream.{name}." for name in ("api", "ui", "driver", "rdd", "execution"))
_MOST_VALUES = 50_000
_MOST_BYTES = 64 << 20
_DEEPEST = 40
_FEW_KEYS = 32
_LONG = 8
_OF_ADDRESS = re.compile(r"local|localhost|tcp|tls|\d{1,5}")
_WRAPPERS = (property, staticmethod, classmethod, functools.partial)
ORDER = "@"
"""Ends the path at which the order of a value's dicts stands."""

_MOST_SHARED, _MOST_SHOWN, _LONGEST_SHOWN = 16, 3, 40


class Privacy(enum.IntEnum):
    """`PUBLIC` is spelled out in the source. `SECRET` is marked as one by its name or form. `OPAQUE` cannot be read."""

    PUBLIC = 0
    PRIVATE = 1
    SECRET = 2
    OPAQUE = 3


@dataclass(frozen=True)
class Value:
    """Equal values have equal `text`, which never leaves the process. An opaque value is equal only to itself.

    `order` stands for the order of the dicts in it. That is kept apart, as it may follow from the process's hash seed.
    """

    text: str
    privacy: Privacy = Privacy.PUBLIC
    order: str = ""

    @classmethod
    def of(cls, parts: Collection["Value"], order: str = "") -> "Value":
        """Several values as one, in their order."""
        text = hashlib.sha256(ascii([part.text for part in parts]).encode()).hexdigest()
        order += "".join(part.order for part in parts)
        privacy = max((part.privacy for part in parts), default=Privacy.PUBLIC)
        return cls(text, privacy, order and hashlib.sha256(order.encode()).hexdigest())

    def digest(self, salt: str) -> str:
        """What a checkpoint may hold. That of a private value is salted, short and slow to compute."""
        if self.privacy >= Privacy.SECRET:
            return "?"
        return self.slow_digest(salt) if self.privacy else hashlib.sha256(self.text.encode()).hexdigest()[:8]

    def slow_digest(self, salt: str) -> str:
        """The digest that it has if it is private."""
        return f"~{_scrypt(self.text, salt)}"

    def has_digest(self, digest: str, salt: str) -> bool:
        """Whether it is the value that a digest was made of, however private that was."""
        return digest == (self.slow_digest(salt) if digest.startswith("~") else Value(self.text).digest(salt))


ABSENT = Value("absent")


class _Data(NamedTuple):
    """A collection that many steps may share, and that has no links to code or to what holds it, so is read once."""

    value: Value
    size: int
    original: Any


class CaptureReader:
    """Reads values. Those for which `skip` is true are left out; `arguments` count as part of the environment.

    >>> from functools import partial
    >>> one, other = (CaptureReader().read(partial(max, default=n)) for n in (1, 2))
    >>> [path for path in one if one[path] != other[path]]
    ['.default']
    """

    def __init__(
        self, skip: Callable[[Any], bool] = lambda _: False, arguments: Mapping[str, str] | None = None
    ) -> None:
        self._skip, self._words = skip, set[str]()
        unspelled = {name: value for name, value in (arguments or {}).items() if not self._is_spelled(value)}
        self._environment = secrets.environment() | unspelled
        self._files: set[str] = set()
        self._holders: list[int] = []
        self._left = self._links = 0
        self._data: dict[tuple[int, bool], _Data] = {}
        for module in pickles.job_modules():
            self._add_file(getattr(sys.modules.get(module), "__file__", None))

    def add_code(self, code: CodeType) -> None:
        """Count a function's file as part of the job's source, or its constants if it has no file."""
        self._add_file(code.co_filename)
        if not sources.text_of(code.co_filename):
            self._words.update(sources.WORD.findall(compiled(code)))

    def _add_file(self, file: str | None) -> None:
        if file is not None and file not in self._files:
            self._files.add(file)
            self._words |= sources.words_in(sources.text_of(file))

    def read(self, value: Any, name: str = "") -> dict[str, Value]:
        """All that `value` is made of, by paths such as `.self.limit`."""
        self._left, self._holders = _MOST_VALUES, []
        self._code: set[int] = set()
        return dict(self._visit(name, value, secrets.is_secret_name(name)))

    def variables_in(self, data: str | bytes) -> list[str]:
        """The environment's variables whose values are in text of any origin. Short ones would be there by chance."""
        text = data.decode(errors="ignore") if isinstance(data, bytes) else data
        if len(text) < _LONG or secrets.is_path(text):
            return []
        return [name for name, forms in self._forms.items() if any(form in text for form in forms)]

    @functools.cached_property
    def _forms(self) -> dict[str, set[str]]:
        folders = f"{os.getcwd()} {os.path.expanduser('~')} {sys.prefix} {__file__} {' '.join(self._files)}"
        return {
            name: {content, quote(content, safe=""), quote_plus(content), content.replace("'", "''")}
            for name, content in self._environment.items()
            if len(content) >= (6 if secrets.is_secret_name(name) else _LONG) and content not in folders
        }

    def _visit(self, path: str, value: Any, is_secret: bool) -> list[tuple[str, Value]]:
        self._left -= 1
        if type(value) in (str, bytes, bytearray, int, float, complex, bool, type(None)):
            return [(path, self._plain(value, is_secret))]
        is_seen = id(value) in self._holders or id(value) in self._code
        self._links += is_seen or callable(value) or isinstance(value, ModuleType)
        if is_seen or self._skip(value):
            return []
        self._holders.append(id(value))
        try:
            if self._left > 0 and len(self._holders) < _DEEPEST:
                return self._compound(path, value, is_secret)
        except Exception:  # Such as a lock or a connection, or any error from the object's own methods.
            pass
        finally:
            self._holders.pop()
        return [(path, Value(f"object {id(value)}", Privacy.OPAQUE))]

    def _compound(self, path: str, value: Any, is_secret: bool) -> list[tuple[str, Value]]:
        kind, parts = self._parts(value)
        names = list(value) if type(value) is dict and parts is value else []
        found = [(path, Value(" ".join([kind, *sorted(names)]), order=ascii(names) if names else ""))]
        if isinstance(value, FunctionType) and is_users(value) and sources.definition_of(value.__code__) is None:
            # Code that was typed at a prompt has left no source.
            constants = [c for code in sources.codes_in(value.__code__) for c in code.co_consts if type(c) is str]
            privacy = Privacy.SECRET if any(secrets.scrub(text) != text for text in constants) else Privacy.PUBLIC
            found.append((f"{path}.__code__", Value(compiled(value.__code__), privacy)))
        if isinstance(parts, Mapping):
            for name, part in sorted(parts.items()):
                found += self._visit(f"{path}.{name}", part, is_secret or _names_secret(name))
            return found
        if len(parts) > self._left:
            raise OverflowError("too large to read")
        if (known := self._data.get((id(value), is_secret))) is not None:
            self._left -= known.size
            return [(path, known.value)]
        left, links = self._left, self._links
        items = [self._whole(part, is_secret) for part in parts]
        order = "".join(item.text for item in items) if isinstance(value, dict) else ""
        if isinstance(parts, set | frozenset) or isinstance(value, dict):
            items.sort(key=lambda item: item.text)
        whole = Value.of([Value(kind), *items], order)
        if links == self._links and left - self._left > _FEW_KEYS:
            self._data[id(value), is_secret] = _Data(whole, left - self._left, value)
        return [(path, whole)]

    def _whole(self, value: Any, is_secret: bool) -> Value:
        seen = set(self._code)  # An item's text must not depend on which items were read before it.
        is_header = type(value) is tuple and len(value) == 2 and type(value[0]) is str and _names_secret(value[0])
        found = self._visit("", value, is_secret or is_header)
        self._code = seen
        return found[0][1] if len(found) == 1 else Value.of([Value(p + v.text, v.privacy, v.order) for p, v in found])

    def _parts(self, value: Any) -> tuple[str, Mapping[str, Any] | Collection[Any]]:
        """What kind of thing it is, and its parts, by name if they have names."""
        if isinstance(value, FunctionType | type | ModuleType):
            self._code.add(id(value))
            return self._parts_of_code(value)
        if isinstance(value, MethodType):
            return "method", {"self": value.__self__, "func": value.__func__}
        if isinstance(value, functools.partial):
            return "partial", {**_attributes(value), **_arguments(value), "__func__": value.func}
        if isinstance(value, property | staticmethod | classmethod):
            return "descriptor", {"func": value.fget if isinstance(value, property) else value.__func__}
        if type(value) in (list, tuple, set, frozenset):
            return type(value).__name__, value
        if type(value) is dict:
            has_names = len(value) <= _FEW_KEYS and all(type(key) is str and self._is_spelled(key) for key in value)
            return "dict", value if has_names else value.items()
        if isinstance(value, os.PathLike):
            return "path", [os.fspath(value)]
        if isinstance(value, Broadcast):
            return "broadcast", {"value": value.value}
        if isinstance(value, Accumulator):  # Its total changes, and its id follows from the order of making.
            return "accumulator", {}
        if isinstance(value, RDD) and isinstance(value._dataset, Leaf):
            return "rdd", list(value._dataset.parts)
        module = type(value).__module__  # A model that learns would read the checkpoint in order to be pickled.
        if module.startswith(_JOB_PACKAGES) or (module.startswith("dstream.") and hasattr(type(value), "latestModel")):
            raise TypeError("it leads to the whole job")
        if isinstance(value, pa.Array | pa.ChunkedArray) and len(value) < self._left:  # Its buffers have padding.
            return "array", value.to_pylist()
        if isinstance(value, np.ndarray | pa.Array | pa.ChunkedArray) and value.nbytes > _MOST_BYTES:
            raise OverflowError("too large to read")
        return _reduced(value)

    def _parts_of_code(self, value: FunctionType | type | ModuleType) -> tuple[str, Mapping[str, Any]]:
        if not isinstance(value, FunctionType):
            if not is_users(value):
                return value.__name__, {}
            owners = reversed([*filter(is_users, value.__mro__)]) if isinstance(value, type) else [value]
            members = (member for owner in owners for member in vars(owner).items())
            return value.__name__, {name: member for name, member in members if _is_written(name, member)}
        code, parts = value.__code__, {}
        if is_users(value):
            self.add_code(code)
            parts = {name: value.__globals__[name] for name in global_names(code) if name in value.__globals__}
        elif "<" not in code.co_qualname:
            return value.__qualname__, {}
        return code_digest(value), parts | bound_values(value) | _attributes(value)

    def _is_spelled(self, text: str) -> bool:
        return all(word in self._words or _OF_ADDRESS.fullmatch(word) for word in sources.WORD.findall(text))

    def _plain(self, value: Any, is_secret: bool) -> Value:
        if isinstance(value, bytes | bytearray):
            privacy = Privacy.SECRET if is_secret else Privacy.PRIVATE
            return Value(hashlib.sha256(value).hexdigest(), privacy if value else Privacy.PUBLIC)
        if not value or isinstance(value, bool | float | complex):
            return Value(ascii(value))
        text = value if isinstance(value, str) else f"{value:d}"
        variables = [name for name, content in self._environment.items() if _is_in(content, text)]
        if isinstance(value, int):
            privacy = Privacy.PUBLIC if not variables else Privacy.PRIVATE
            return Value(text, Privacy.SECRET if variables and is_secret else privacy)
        if any(map(secrets.is_secret_name, variables)) or (len(text) >= _LONG and secrets.scrub(text) != text):
            return Value(ascii(text), Privacy.SECRET)
        if is_secret:  # In `for token in ["a", "b"]`, the name means something else.
            return Value(ascii(text), Privacy.PRIVATE if self._is_spelled(text) and not variables else Privacy.SECRET)
        is_public = secrets.is_path(text) or (not variables and self._is_spelled(text))
        return Value(ascii(text), Privacy.PUBLIC if is_public else Privacy.PRIVATE)


def bound_values(fn: FunctionType) -> dict[str, Any]:
    """A function's default arguments and the variables of its closure, by name."""
    code = fn.__code__
    bound = dict(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            bound[name] = cell.cell_contents
    return bound | (fn.__kwdefaults__ or {})


def global_names(code: CodeType) -> list[str]:
    """The global variables that a function reads."""
    return sorted(set(variables(code, "LOAD_GLOBAL", "LOAD_NAME")))


def variables(code: CodeType, *operations: str) -> Iterator[str]:
    """The names that `code`, and the functions inside it, use in those ways."""
    steps = (step for inner in sources.codes_in(code) for step in dis.get_instructions(inner))
    return (step.argval for step in steps if step.opname in operations)


def settings_digest(fn: Any) -> str:
    """A digest of a function's code, and of the numbers, text and paths that are bound into it, secrets left out."""
    bound: dict[str, Any] = {}
    if isinstance(fn, functools.partial):
        bound, fn = _arguments(fn), fn.func
    bound |= bound_values(fn) if isinstance(fn, FunctionType) else {}
    reader, texts = CaptureReader(), [code := code_digest(fn)]
    for name, value in sorted(bound.items()):
        if isinstance(value, int | float | str | os.PathLike):
            # Without its password, a URL still says what is read.
            read = Value.of(reader.read(redact(value) if isinstance(value, str) else value, name).values())
            texts.append(read.text if read.privacy < Privacy.SECRET else "")
    return _scrypt(ascii(texts), code) if any(texts[1:]) else code


def _attributes(fn: Callable[..., Any]) -> dict[str, Any]:
    return {f"__dict__.{name}": value for name, value in vars(fn).items() if not name.startswith("__")}


def _arguments(fn: functools.partial[Any]) -> dict[str, Any]:
    return {str(at): value for at, value in enumerate(fn.args)} | fn.keywords


def _reduced(value: Any) -> tuple[str, Mapping[str, Any]]:
    """The parts that pickling would save."""
    reducer = copyreg.dispatch_table.get(type(value))
    reduced: Any = reducer(value) if reducer else value.__reduce_ex__(4)
    if isinstance(reduced, str):
        wrapped = getattr(value, "__wrapped__", None)  # Such as a function with a cache.
        return reduced, {"__wrapped__": wrapped} if wrapped else {}
    _, arguments, state, items, entries, *_ = [*tuple(reduced), None, None, None]
    parts = {"__class__": type(value), "__args__": [part for part in arguments if part is not type(value)]}
    if isinstance(value, set | frozenset):
        parts["__args__"] = set(value)
    if items or entries:
        parts["__items__"] = list(items) if items else dict(entries)
    has_names = type(state) is dict and all(type(name) is str for name in state)
    return type(value).__name__, parts | (state if has_names else {"__state__": state})


def is_users(value: FunctionType | type | ModuleType) -> bool:
    """Whether it is the job's own code, and no library's."""
    if isinstance(value, FunctionType):
        return not sources.is_library(value.__code__.co_filename)
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__
    return name == "__main__" or not sources.is_library(getattr(sys.modules.get(name), "__file__", None))


def _is_written(name: str, member: Any) -> bool:
    """Whether the user wrote a member of a class or module. What Python adds differs from version to version."""
    if isinstance(member, FunctionType):
        return not member.__code__.co_filename.startswith("<string") and "annotate" not in name and is_users(member)
    return not name.startswith(("__", "_abc_")) and (not hasattr(member, "__get__") or isinstance(member, _WRAPPERS))


def _names_secret(name: str) -> bool:
    """In code, `key` is a row's key."""
    return name != "key" and secrets.is_secret_name(name)


def _is_in(content: str, text: str) -> bool:
    """A short variable, such as `USER=root`, would be found within other words by chance."""
    return content in text and (len(content) >= _LONG or content in (text, *sources.WORD.findall(text)))


def compiled(code: CodeType) -> str:
    """Text that stands for code within one version of Python."""

    def constant(value: Any) -> Any:
        return sorted(map(ascii, value)) if isinstance(value, frozenset) else getattr(value, "co_name", value)

    return ascii([(c.co_code, c.co_names, list(map(constant, c.co_consts))) for c in sources.codes_in(code)])


@functools.lru_cache(maxsize=4096)
def _scrypt(text: str, salt: str) -> str:
    return hashlib.scrypt(text.encode(), salt=salt.encode(), n=1 << 14, r=8, p=1, dklen=4).hex()


class Captures:
    """The values that each saved step depends on, and what a commit holds of them so that look-alike steps stay apart.

    They are read once, before the first batch. `twins` are the saved steps, grouped by their kind and their code.
    """

    def __init__(self, twins: Iterable[Sequence[Node]]) -> None:
        self._reader = CaptureReader()
        self._own: dict[Node, dict[str, Value]] = {}
        self._paths: dict[Node, dict[str, list[Value]]] = {}
        self._all: dict[Node, dict[str, Value]] = {}
        self.saved: dict[Node, str] = {}
        """As `path=digest` pairs. A value that is not in the job's source is there only if a twin has another."""
        for group in twins:
            self._all |= {node: self._gather(node) for node in group}
            apart = [path for path in differences(map(self.of, group)) if self._tells_apart(group, path)]
            self.saved |= {node: _digests(self.of(node), apart) for node in group}

    def of(self, node: Node) -> Mapping[str, Value]:
        """What a step and those before it have captured, by a digest of each value's path."""
        return self._all[node]

    def describe(self, node: Node, others: Sequence[Node]) -> str:
        """Such as `level='INFO', password`: where a step differs from others. Only public values are shown."""
        apart, shown = set(differences(map(self.of, [node, *others]))), []
        for path, values in self._paths[node].items():
            if not apart.isdisjoint([_key(path), _key(path) + ORDER]):
                name, value = path.rpartition(".")[2], values[-1]
                is_plain = value.privacy is Privacy.PUBLIC and len(value.text) <= _LONGEST_SHOWN
                shown.append(scrub(f"{name}={value.order or value.text}") if is_plain else f"its own {name}")
        return ", ".join(shown[:_MOST_SHOWN])

    def _tells_apart(self, twins: Sequence[Node], path: str) -> bool:
        """The order of a dict counts only between twins whose dicts are equal."""
        pairs = {(self.of(node).get(path.removesuffix(ORDER)), self.of(node).get(path)) for node in twins}
        return not path.endswith(ORDER) or len(pairs) > len({value and value.text for value, _ in pairs})

    def _gather(self, node: Node) -> dict[str, Value]:
        found = self._paths[node] = defaultdict(list)
        for step in () if node.role == "sink" else inputs_first([node], lambda step: step.parents):
            if step not in self._own:
                given = captured_by(step.fingerprint).items()
                self._own[step] = {p: v for name, value in given for p, v in self._reader.read(value, name).items()}
            for path, value in self._own[step].items():
                found[path].append(value)
        nearest_first = sorted(found, key=lambda path: (path.count(".") or 2, path))
        values = {_key(path): Value.of(found[path]) for path in nearest_first}
        return values | {key + ORDER: Value(value.order, value.privacy) for key, value in values.items() if value.order}


def differences(captures: Iterable[Mapping[str, Value]]) -> list[str]:
    """The paths at which some steps' values are not all equal."""
    steps = list(captures)
    paths = sorted({path for values in steps for path in values})
    return [path for path in paths if len({values.get(path, ABSENT).text for values in steps}) > 1]


def _key(path: str) -> str:
    return hashlib.sha256(ascii(path).encode()).hexdigest()[:8]


def _digests(values: Mapping[str, Value], apart: list[str]) -> str:
    """Public values are for a twin that an edit may add."""
    public = [path for path, value in values.items() if value.privacy is Privacy.PUBLIC and ORDER not in path]
    public = public[:_MOST_SHARED]
    return " ".join(f"{path}={values.get(path, ABSENT).digest(path)}" for path in dict.fromkeys([*apart, *public]))
