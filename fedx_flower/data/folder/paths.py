"""From a path in a table to a file."""

import os
import re
from collections import defaultdict
from functools import cache, cached_property, partial
from pathlib import PurePosixPath

from fedx_flower.data.names import fold
from fedx_flower.data.source import Source
from fedx_flower.errors import FedXError

IMAGE = re.compile(r"\.(jpe?g|png|tiff?)$", re.IGNORECASE)


class Finder:
    """Matches paths written on any system, in any case, with or without their ending."""

    def __init__(self, source: Source, images: list[str]) -> None:
        self._source, self._images, self._exact = source, images, set(images)
        self._written: dict[tuple[str, str], str] = {}
        self._from_root = cache(partial(_from_root, source))

    def find(self, written: str, table: str) -> str:
        """Return a name in the source, which may lead out of it if it is a plain folder."""
        path = PurePosixPath(written.replace("\\", "/")).as_posix()
        file = self._match(path, folder_of(table))
        first = self._written.setdefault((table, file), path)
        if first != path and IMAGE.sub("", fold(first)) != IMAGE.sub("", fold(path)):
            raise FedXError(f"{table} lists {first} and {path}, and only {file} is there.")
        return file

    def _match(self, path: str, folder: str) -> str:
        if folder + path in self._exact:
            return folder + path
        if IMAGE.search(path) and (above := self._from_root(folder, folder_of(path))) is not None:
            name = above + path.rpartition("/")[2]
            if name in self._exact:
                return name
            if name.startswith("../") and (self._source.root / name).is_file():
                return name
        # The path may start above the table's folder, or below it.
        by_whole, by_tail = self._spellings
        longer = (by_whole.get(fold(folder) + tail) for tail in _tails(fold(path)))
        matches = next(filter(None, longer), None) or by_tail.get(fold(path), [])
        if len(matches) > 1:
            raise FedXError(f"{path} may be {matches[0]} or {matches[1]}. Give its full path.")
        return matches[0] if matches else path.lstrip("/").replace("../", "")

    @cached_property
    def _spellings(self) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
        """The images by their folded paths, and by each tail of those."""
        by_whole, by_tail = defaultdict(list), defaultdict(list)
        for image in self._images:
            for spelling in fold(image), IMAGE.sub("", fold(image)):
                by_whole[spelling].append(image)
                for tail in _tails(spelling):
                    by_tail[tail].append(image)
        return by_whole, by_tail


def folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _from_root(source: Source, folder: str, written: str) -> str | None:
    """Return the way from the root to a folder that a table names, if it is on this disk."""
    if not (source.path.is_dir() and (found := source.root / folder / written).is_dir()):
        return None
    return f"{os.path.relpath(found.resolve(), source.root)}/".removeprefix("./")


def _tails(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
