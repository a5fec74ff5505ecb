"""What keeps text as it is when a spreadsheet opens a CSV file."""

import re
from collections.abc import Iterable

_NOT_TEXT = re.compile(
    r"\s*[-=+@\uff0b\uff0d\uff1d\uff20]|[\t\r\n]|(?!(0|[1-9]\d{0,10})$)\.?\d[\d .,:/%eE+\-]*$"
)
"""What a spreadsheet runs as a formula, or rewrites as a number or a date."""


def as_text(cell: str) -> str:
    return f"'{cell}" if _NOT_TEXT.match(cell) else cell


def encoding_for(texts: Iterable[str]) -> str:
    """Without a byte-order mark, Excel does not take a file for UTF-8."""
    return "utf-8" if all(text.isascii() for text in texts) else "utf-8-sig"
