"""sqlglot's Spark dialect, changed so that its tree keeps what the user wrote and has Spark's precedence.

sqlglot parses in order to translate, so it merges functions that are nearly alike and rewrites their arguments. Here
every call is `Anonymous`, and types and intervals keep their text.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from sqlglot import exp
from sqlglot.dialects.spark import Spark
from sqlglot.parsers.spark import SparkParser
from sqlglot.tokens import Token, TokenType

from dstream.spark.expressions.intervals import is_unit

_Parse = Callable[[], Any]
_LEVELS = [{TokenType.PIPE: "|"}, {TokenType.CARET: "^"}, {TokenType.AMP: "&"}]
_TERMS = {TokenType.PLUS: "+", TokenType.DASH: "-", TokenType.DPIPE: "concat"}
_SHIFTS = {"<<": [TokenType.LT] * 2, ">>>": [TokenType.GT] * 3, ">>": [TokenType.GT] * 2}
_UNIT_FIRST = ("TIMESTAMPADD", "TIMESTAMPDIFF", "DATEADD", "DATE_ADD", "DATEDIFF", "DATE_DIFF", "TIMEDIFF")


def _call(name: str, *args: Any) -> exp.Anonymous:
    return exp.Anonymous(this=name, expressions=list(args))


def _unit_first(name: str) -> Callable[[list[Any]], Any]:
    """With three arguments, the first of these functions is a bare word."""

    def build(args: list[Any]) -> Any:
        if len(args) != 3 or not isinstance(args[0], exp.Column):
            return _call(name, *args)
        return _call("timestampadd" if "ADD" in name else "timestampdiff", exp.Literal.string(args[0].name), *args[1:])

    return build


class _Parser(SparkParser):
    STRICT_CAST = True
    FUNCTIONS: ClassVar[dict[str, Any]] = {name: _unit_first(name) for name in _UNIT_FIRST}
    FUNCTION_PARSERS: ClassVar[dict[str, Any]] = {
        **{name: SparkParser.FUNCTION_PARSERS[name] for name in ("CAST", "TRY_CAST")},
        **{name: lambda self, name=name: self._with_words(name, "FROM", "FOR") for name in ("SUBSTR", "SUBSTRING")},
        "EXTRACT": lambda self: self._extract(),
        "OVERLAY": lambda self: self._with_words("overlay", "PLACING", "FROM", "FOR"),
        "POSITION": lambda self: self._position(),
        "TRIM": lambda self: self._trim(),
    }
    NO_PAREN_FUNCTION_PARSERS: ClassVar[dict[str, Any]] = {
        name: SparkParser.NO_PAREN_FUNCTION_PARSERS[name] for name in ("CASE", "ANY")
    }
    ARRAY_CONSTRUCTORS: ClassVar[dict[str, Any]] = {}
    NO_PAREN_FUNCTIONS: ClassVar[dict[Any, Any]] = {}
    UNARY_PARSERS: ClassVar[dict[Any, Any]] = {
        **SparkParser.UNARY_PARSERS,
        TokenType.PLUS: lambda self: _call("positive", self._parse_unary()),
    }
    TYPE_LITERAL_PARSERS: ClassVar[dict[Any, Any]] = {
        kind: lambda self, text, to: exp.Cast(this=text, to=to, action="literal")
        for kind in exp.DataType.TEMPORAL_TYPES
    }

    def _parse_is(self, this: Any) -> Any:
        found = super()._parse_is(this)
        is_not_null = isinstance(found, exp.Not) and isinstance(found.this.expression, exp.Null)
        return _call("isnotnull", this) if is_not_null else found

    def _parse_bitwise(self, level: int = 0) -> Any:
        if level < len(_LEVELS):
            return self._chain(_LEVELS[level], lambda: self._parse_bitwise(level + 1))
        left = self._parse_term()
        while name := next((name for name, kinds in _SHIFTS.items() if self._sees(kinds)), None):
            self._advance(len(name))
            left = _call(name, left, self._required(self._parse_term()))
        return left

    def _parse_term(self, *args: Any, **options: Any) -> Any:
        return self._chain(_TERMS, self._parse_factor)

    def _parse_types(self, *args: Any, **options: Any) -> Any:
        start = self._index
        kind = super()._parse_types(*args, **options)
        if kind is not None:
            tokens = self._tokens[start : self._index]
            quoted = (
                f"`{t.text.replace('`', '``')}`" if t.token_type == TokenType.IDENTIFIER else t.text for t in tokens
            )
            kind.meta["text"] = " ".join(quoted)
        return kind

    def _parse_interval(self, *args: Any, **options: Any) -> Any:
        start, words = self._index, []
        if not self._match(TokenType.INTERVAL):
            return None
        while True:
            before = self._index
            sign = self._prev.text if self._match_set((TokenType.DASH, TokenType.PLUS)) else ""
            is_amount = self._match_set((TokenType.STRING, TokenType.NUMBER))
            amount = self._prev
            if is_amount and self._curr and is_unit(self._curr.text):
                words += [sign + amount.text, self._curr.text]
                self._advance()
                if self._match_text_seq("TO") and self._advance_any():
                    words += ["to", self._prev.text]
            elif is_amount and not words:
                return exp.Interval(this=exp.Literal.string(sign + amount.text))
            else:
                self._retreat(before if words else start)
                return exp.Interval(this=exp.Literal.string(" ".join(words))) if words else None

    def _chain(self, names: dict[TokenType, str], parse: _Parse) -> Any:
        left = parse()
        while left is not None and self._match_set(names):
            left = _call(names[self._prev.token_type], left, self._required(parse()))
        return left

    def _sees(self, kinds: list[TokenType]) -> bool:
        return [token.token_type for token in self._tokens[self._index : self._index + len(kinds)]] == kinds

    def _required(self, operand: Any) -> Any:
        if operand is None:
            self.raise_error("An operand is missing")
        return operand

    def _with_words(self, name: str, *words: str) -> Any:
        """A call whose arguments these words may part, in place of commas."""
        args = [self._required(self._parse_bitwise())]
        while self._match(TokenType.COMMA) or self._match_texts(words):
            args.append(self._required(self._parse_bitwise()))
        return _call(name, *args)

    def _extract(self) -> Any:
        unit = self._required(self._advance_any(ignore_reserved=True)).text
        self._required(self._match_set((TokenType.FROM, TokenType.COMMA)) or None)
        return _call("extract", exp.Literal.string(unit), self._required(self._parse_bitwise()))

    def _position(self) -> Any:
        start = self._index
        self._parse_bitwise()
        name = "locate" if self._match(TokenType.IN) else "position"
        self._retreat(start)
        return self._with_words(name, "IN")

    def _trim(self) -> Any:
        """As in Spark's own two-argument forms, the characters to remove come first."""
        names = {"BOTH": "trim", "LEADING": "ltrim", "TRAILING": "rtrim"}
        name = names[self._prev.text.upper()] if self._match_texts(names) else "trim"
        self._match(TokenType.FROM)
        return self._with_words(name, "FROM")


def parse(text: str) -> list[Any]:
    """sqlglot's tree for each statement of some text."""
    dialect, tokens = Spark(), list[Token]()
    found = dialect.tokenize(text)
    for at, token in enumerate(found):
        if token.token_type == TokenType.WINDOW and [each.text.upper() for each in found[at + 2 : at + 4]] != [
            "AS",
            "(",
        ]:
            token.token_type = TokenType.VAR  # It is the function, or its column.
        if tokens and _is_doubled_quote(tokens[-1], token, text):
            tokens[-1].text, tokens[-1].end = tokens[-1].text + text[token.start] + token.text, token.end
        else:
            tokens.append(token)
    return _Parser(dialect=dialect).parse(tokens, text)


def _is_doubled_quote(before: Token, after: Token, text: str) -> bool:
    are_strings = before.token_type == after.token_type == TokenType.STRING
    return are_strings and before.end + 1 == after.start and text[before.end] == text[after.start]
