"""Text for a terminal, on which users' names and values must not act as commands."""

import re

# Control characters but the newline, and those that turn the direction of the text.
_COMMANDS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """With each control character spelled as Python would, such as \\x1b. Lines stay lines."""
    return _COMMANDS.sub(lambda match: ascii(match[0])[1:-1], text)


def on_one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def aligned(rows: list[list[str]]) -> list[str]:
    """The lines of a table."""
    cells = [list(map(on_one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
