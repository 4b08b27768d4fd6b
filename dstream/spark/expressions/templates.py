"""Building SQL in which an argument is evaluated once, however often it is used."""

import functools

from dstream.spark.expressions.values import Value, let, variable


def fill(template: str, *args: Value | str, **constants: object) -> str:
    """A template with `{0}`, `{1}`... for `args`, which it may repeat, and `{name}` for text to put in as it is."""

    def bind(names: tuple[str, ...], name: str | None = None) -> str:
        names = names if name is None else (*names, name)
        if (at := len(names)) == len(args):
            return template.format(*names, **constants)
        rest = functools.partial(bind, names)
        return let(args[at], rest) if template.count(f"{{{at}}}") > 1 else rest(str(args[at]))

    return bind(())


def attempt(template: str, *args: Value | str) -> str:
    """A template's value, or null where it fails. An argument that fails still fails the query."""
    if all(isinstance(arg, Value) and (arg.attribute or arg.literal) for arg in args):
        return f"try({template.format(*args)})"
    name = variable(*args)
    packed = ", ".join(f"a{at} := {arg}" for at, arg in enumerate(args))
    body = template.format(*(f"struct_extract({name}, 'a{at}')" for at in range(len(args))))
    return f"list_transform([struct_pack({packed})], lambda {name}: try({body}))[1]"


def listed(values: "list[Value] | list[str]") -> str:
    """Values as the arguments of a call."""
    return ", ".join(map(str, values))
