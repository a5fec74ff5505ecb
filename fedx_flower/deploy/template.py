"""The files in `templates/`. Only validated values go into them, never a user's free text."""

from pathlib import Path
from string import Template


class _Template(Template):
    delimiter = "@"  # nginx and Compose have their own use for $


def fill(name: str, **values: object) -> bytes:
    text = (Path(__file__).parent / "templates" / name).read_text()
    return _Template(text).substitute(values).encode()
