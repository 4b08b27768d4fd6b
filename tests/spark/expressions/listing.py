def lines(text, prefix=""):
    """The cases in some text, which has several on a line, with a bar between spaces to part them."""
    return [prefix + case.strip() for line in text.strip().splitlines() for case in line.split(" | ")]
