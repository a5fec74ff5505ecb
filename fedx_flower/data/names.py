"""Names of bands, classes and countries, matched as people spell them."""

import re
import unicodedata
from collections.abc import Sequence

from fedx_flower.errors import FedXError


def fold(name: str) -> str:
    """Return what all spellings of a name share. macOS, for one, stores é as two characters."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().split())


def choose(what: str, wanted: Sequence[str], known: Sequence[str]) -> list[int]:
    """Return where each wanted name is among the known ones. B4 is B04, and 2 is band2."""

    def plain(name: str) -> str:
        return re.sub(r"^(?:(b)0|band)(?=\d+$)", r"\1", fold(name))

    places = {plain(name): place for place, name in enumerate(known)}
    if unknown := [name for name in wanted if plain(name) not in places]:
        raise FedXError(f"There is no {what} {unknown[0]}, only {', '.join(known)}.")
    chosen = [places[plain(name)] for name in wanted]
    if len(set(chosen)) < len(chosen):
        raise FedXError(f"A {what} is named twice in {', '.join(wanted)}.")
    return chosen
