"""From a table's cell to the labels in it."""

import re
from collections import Counter
from collections.abc import Callable, Collection

from fedx_flower.data.names import fold

NOT_AVAILABLE = ("na", "n/a", "#n/a", "nan", "<na>", "null")


def splitter(cells: set[str], classes: Collection[str], title: str) -> Callable[[str], list[str]]:
    """Choose how cells come apart. A comma may belong to a name, as in `Beaches, dunes, sands`."""
    known, distinct = set(map(fold, classes)), set(map(fold, cells))
    explicit = any(re.search("[;|]", cell) for cell in cells)
    uses = Counter(part for cell in distinct for part in set(_parts(cell, ",")))
    # Under a title such as `label`, that two names start alike is no sign of a list.
    is_plural = re.search("(labels|classes|ies|tags|names)$", fold(title))
    labels = known | distinct | {part for part in uses if is_plural and uses[part] > 1}

    def take_apart(cell: str) -> list[str]:
        if fold(cell) in known:
            return [cell]
        if re.fullmatch(r"""\[.*\]|[({](['"].*|[\d\s,.]*)[)}]""", cell):  # as Python prints them
            quoted = [match[2] for match in re.finditer(r"""(['"])(.+?)\1""", cell)]
            return quoted or _parts(cell[1:-1], r",|(?<=[\d.])\s+(?=\d)")
        if fold(title) == "tags" and not explicit and "," not in cell:
            return cell.split()
        parts = _parts(fold(cell), ",")
        is_list = parts[1:] and not labels.isdisjoint(parts) and not re.search("[;|]", cell)
        return _parts(cell, "," if is_list else "[;|]")

    return lambda cell: [re.sub(r"^(\d+)\.0*$", r"\1", label) for label in take_apart(cell)]


def _parts(cell: str, separator: str) -> list[str]:
    return [part for part in map(str.strip, re.split(separator, cell)) if part]
