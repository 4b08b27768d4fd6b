"""Java's regular expressions, respelled for RE2, which DuckDB has, and for Python, which runs what RE2 cannot.

What neither reads as Java does is refused.
"""

import functools
import re
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NoReturn

from dstream.core import codes
from dstream.spark.errors import analysis, unsupported

_ENDS = "\\n\\r\x85\u2028\u2029"
_SETS = {"d": "0-9", "w": "0-9A-Z_a-z", "s": r"\t-\r ", "v": "\\n-\\r\x85\u2028\u2029"}
_SETS |= {"Alpha": "A-Za-z", "Digit": "0-9", "Alnum": "0-9A-Za-z", "Upper": "A-Z", "Lower": "a-z", "Blank": r" \t"}
_SETS |= {"Punct": r"!-/:-@\[-`{-~", "Space": _SETS["s"], "XDigit": "0-9A-Fa-f", "ASCII": r"\x00-\x7f", "Print": " -~"}
_SETS |= {"Graph": "!-~", "Cntrl": r"\x00-\x1f\x7f"}
_CONTROLS = {"t": "\t", "n": "\n", "r": "\r", "f": "\f", "a": "\a", "e": "\x1b"}
_ESCAPE = r"\\(?:[pP]\{\w+\}|[pP]\w|u[0-9a-fA-F]{4}|x[0-9a-fA-F]{2}|x\{[0-9a-fA-F]+\}|0[0-3]?[0-7]{1,2}|k<\w+>|.)"
_TOKEN = re.compile(
    rf"\\Q.*?(?:\\E|\Z)|{_ESCAPE}|\[\^?\]?(?:\\.|[^\]\\])*\]|\(\?(?:<?[=!]|>|<\w+>|[a-zA-Z-]*[:)])"
    r"|(?:[*+?]|\{\d+(?:,\d*)?\})[?+]?|.",
    re.DOTALL,
)
_LAST_END = f"(?=(?:\\r\\n|(?<!\\r)\\n|[{_ENDS[2:]}])?\\Z)"
_WORD = "(?u:\\w)"  # For Java 17, letters of any script make up a word.


@dataclass(frozen=True)
class Regex:
    """One expression in both spellings.

    `re2` is None if RE2 cannot run it. If `needs_plain_text`, RE2 agrees with Java only on printable ASCII. The
    libraries also differ in how they go on after an empty match, which `can_be_empty` warns of. `literal` is the text
    to find, if that is all that there is to it.
    """

    re2: str | None
    python: str
    groups: int
    names: dict[str, int]
    needs_plain_text: bool
    can_be_empty: bool
    literal: str | None


def translate(pattern: str) -> Regex:
    """Read an expression of Java's."""
    return _Translator(pattern).regex()


@functools.lru_cache(256)
def compiled(python: str) -> re.Pattern[str]:
    """A `Regex.python`, ready to run. Python has no Unicode categories, so they are spelled out."""
    return re.compile(re.sub(r"\\\\|\\p\{(\w+)\}", lambda m: _category(m[1]) if m[1] else m[0], python), re.ASCII)


def matches(python: str, text: str) -> Iterator[re.Match[str]]:
    """Every match. After an empty one Java moves on by a character."""
    search, at = compiled(python).search, 0
    while at <= len(text) and (found := search(text, at)):
        yield found
        at = found.end() + (not found[0])


@functools.cache
def _category(name: str) -> str:
    inside = "".join("01"[unicodedata.category(chr(code)).startswith(name)] for code in range(sys.maxunicode + 1))
    return "".join(f"\\U{run.start():08x}-\\U{run.end() - 1:08x}" for run in re.finditer("1+", inside))


def _escaped(char: str) -> str:
    return char if char.isalnum() or not char.isascii() else f"\\x{ord(char):02x}"


@dataclass
class _Group:
    """Whether an open group can match nothing: in an earlier branch, before its last item, and in that item."""

    branch: bool = False
    before: bool = True
    last: bool = True
    is_lookaround: bool = False
    flags: str = ""

    @property
    def can_be_empty(self) -> bool:
        return self.branch or (self.before and self.last) or self.is_lookaround


class _Translator:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._open, self._names, self._groups = pattern, [_Group()], dict[str, int](), 0
        self._re2, self._python, self._chars = "", "", list[str | None]()
        self._needs_python = self._needs_plain_text = False

    def regex(self) -> Regex:
        for token in _TOKEN.findall(self._pattern):
            self._token(token)
        try:
            re.compile(re.sub(r"\\\\|\\p\{\w+\}", "a", self._python), re.ASCII)
        except (re.error, OverflowError) as error:
            self._refuse(str(error).partition(" at position")[0])
        chars = [char for char in self._chars if char is not None]
        literal = "".join(chars) if chars and len(chars) == len(self._chars) else None
        re2, can_be_empty = None if self._needs_python else self._re2, self._open[0].can_be_empty
        return Regex(re2, self._python, self._groups, self._names, self._needs_plain_text, can_be_empty, literal)

    def _add(self, re2: str | None, python: str | None = None, *, empty: bool | None = None) -> None:
        """Write a piece. `empty` is given for an item, and says whether it can match nothing."""
        self._needs_python |= re2 is None
        self._re2, self._python = self._re2 + (re2 or ""), self._python + (python or re2 or "")
        if empty is not None:
            group = self._open[-1]
            group.before, group.last = group.before and group.last, empty

    def _item(self, sql: str) -> None:
        self._add(f"(?i:{sql})" if "i" in self._open[-1].flags else sql, empty=False)

    def _token(self, token: str) -> None:
        group, char = self._open[-1], self._char(token)
        self._chars.append(char if "i" not in group.flags else None)
        if char is not None:
            for each in char:
                self._item(_escaped(each))
        elif token[0] in "*+?{":
            self._repeat(token)
        elif token[0] in "()":
            self._bracket(token)
        elif token == "|":
            group.branch, group.before, group.last = group.can_be_empty, True, True
            self._add(token)
        elif token == ".":
            self._item("(?s:.)" if "s" in group.flags else f"[^{_ENDS}]")
        elif token[0] == "[":
            self._item(self._class(token))
        elif members := self._set(token):
            self._item(f"[{'^' * token[1].isupper()}{members}]")
        else:
            self._anchor(token)

    def _char(self, token: str) -> str | None:
        """The text that a token stands for, if it is no more than that."""
        if token[0] != "\\":
            return token if len(token) == 1 and token not in "*+?{()|.[^$" else None
        kind, rest = token[1:2], token[2:]
        if kind == "Q":
            return rest.removesuffix("\\E")
        if kind in ("u", "x", "0") and rest:
            code = int(rest.strip("{}"), 8 if kind == "0" else 16)
            return chr(code) if code <= sys.maxunicode and not 0xD800 <= code < 0xE000 else None
        return _CONTROLS.get(kind) or (kind if kind and not (kind.isascii() and kind.isalnum()) else None)

    def _set(self, token: str) -> str | None:
        """What goes between brackets for such as `\\d`. A capital letter means all but those."""
        name = token[2:].strip("{}") if token[1:2] in ("p", "P") else token[1:].lower() if token[0] == "\\" else ""
        if token[1:2] in ("p", "P") and "i" in self._open[-1].flags:
            return None
        if token[1:2] in ("p", "P") and re.fullmatch(r"L[ultmo]?|M[nce]?|N[dlo]?|P[cdseifo]?|S[mcko]?|Z[slp]?", name):
            return f"\\p{{{name}}}"
        return _SETS.get(name)

    def _class(self, token: str) -> str:
        is_negated = token.startswith("[^")
        parts, inside, others = re.findall(rf"{_ESCAPE}|&&|.", token[1 + is_negated : -1], re.DOTALL), "", []
        while parts:
            part = parts.pop(0)
            if members := self._set(part):
                others += [f"[^{members}]"] * part[1].isupper()
                inside += members * part[1].islower()
                continue
            inside += self._member(part)
            if parts[:1] == ["-"] and parts[1:]:
                inside += f"-{self._member(parts[1])}"
                del parts[:2]
        if not others:
            return f"[{'^' * is_negated}{inside}]" if inside else self._refuse("a bracket is not closed")
        either = f"(?:{'|'.join([f'[{inside}]'] * bool(inside) + others)})"
        self._needs_python |= is_negated
        return f"(?:(?!{either})(?s:.))" if is_negated else either

    def _member(self, part: str) -> str:
        char = self._char(part) if part[0] == "\\" else part
        if part in ("[", "&&") or not char or len(char) > 1:
            self._refuse(f"it has {part} between brackets")
        return _escaped(char)

    def _repeat(self, token: str) -> None:
        group, counts = self._open[-1], [int(count) for count in re.findall(r"\d+", token)]
        if token == "{":
            raise analysis(
                codes.INVALID_ARGUMENT, f"The regular expression {self._pattern!r} has a stray {{.", "Escape it."
            )
        is_possessive, may_repeat_nothing = len(token) > 1 and token[-1] == "+", group.last and token[0] != "?"
        is_nested_count = bool(counts) and "{" in self._re2 and self._re2.endswith(")")  # RE2 limits their product.
        self._needs_python |= is_possessive or may_repeat_nothing or is_nested_count or max([0, *counts]) > 1000
        group.last |= token[0] in "*?" or counts[:1] == [0]
        self._add(token)

    def _bracket(self, token: str) -> None:
        group = self._open[-1]
        if token == ")":
            if len(self._open) == 1:
                self._refuse("a bracket is not opened")
            self._open.pop()
            self._add(token, empty=group.can_be_empty)
        elif found := re.fullmatch(r"\(\?([a-zA-Z]*)-?([a-zA-Z]*)([:)])", token):
            if set(found[1] + found[2]) - set("ism"):
                self._refuse(f"it has the flags {token}")
            flags = "".join(set(group.flags + found[1]) - set(found[2]))
            self._needs_plain_text |= "i" in flags
            if found[3] == ")":
                group.flags = flags
            else:
                self._open.append(_Group(flags=flags))
                self._add("(?:")
        elif token == "(" or token[3:-1].isalnum():
            self._groups += 1
            self._names |= {token[3:-1]: self._groups} if token != "(" else {}
            self._open.append(_Group(flags=group.flags))
            self._add("(")
        else:
            self._open.append(_Group(is_lookaround=token != "(?>", flags=group.flags))
            self._add(None, token)

    def _anchor(self, token: str) -> None:
        by_line = "m" in self._open[-1].flags
        anchors = {
            "^": ("^", f"(?:\\A|(?<=[{_ENDS}])(?!(?<=\\r)\\n))(?!\\Z)") if by_line else ("^", "\\A"),
            "$": ("$", f"(?=(?<!\\r)\\n|[{_ENDS[2:]}]|\\Z)" if by_line else _LAST_END),
            "\\A": ("^", "\\A"),
            "\\z": ("$", "\\Z"),
            "\\Z": ("$", _LAST_END),
            "\\b": ("\\b", f"(?:(?<={_WORD})(?!{_WORD})|(?<!{_WORD})(?={_WORD}))"),
            "\\B": ("\\B", f"(?:(?<={_WORD})(?={_WORD})|(?<!{_WORD})(?!{_WORD}))"),
        }
        if token in anchors:
            self._needs_plain_text |= anchors[token][1] not in ("\\A", "\\Z")
            self._needs_python |= by_line and token == "^"
            self._add(*anchors[token], empty=True)
        elif (number := self._names.get(token[3:-1], token[1:])) and str(number).isdigit() and self._groups < 10:
            self._add(None, f"(?{'i' * ('i' in self._open[-1].flags)}:\\{number})", empty=True)
        else:
            self._refuse(f"it has {token}")

    def _refuse(self, why: str) -> NoReturn:
        raise unsupported(f"the regular expression {self._pattern!r}: {why}", "Correct it, or write it another way.")
