"""Which of a file's bands are the model's."""

from collections.abc import Sequence

from fedx_flower.data.eurosat import MULTISPECTRAL
from fedx_flower.data.folder.tiles import default_names
from fedx_flower.data.names import choose
from fedx_flower.errors import FedXError
from fedx_flower.inference.card import Card


def find_bands(card: Card, names: Sequence[str], count: int, picked: Sequence[str]) -> list[int]:
    """Return the place of each of the model's bands in a file.

    Args:
        names: Of the file's `count` bands, if it states them.
        picked: The user's choice, by name or by number from 1.
    """
    if picked:
        return [_place(band, names, count) for band in picked]
    if places := matched_bands(card, names, count):
        return places
    listed = f" ({', '.join(names)})" if names else ""
    raise FedXError(
        f"it has {count} band{'s' * (count != 1)}{listed}, and the model takes {len(card.bands)} "
        f"({', '.join(card.bands)}). If it holds them, give their numbers or names in that "
        "order with --bands"
    )


def matched_bands(card: Card, names: Sequence[str], count: int) -> list[int]:
    """Return the places of the model's bands by their names alone, or nothing."""
    try:
        return choose("band", card.bands, names or assumed_names(card, count))
    except FedXError:
        return []


def assumed_names(card: Card, count: int) -> tuple[str, ...]:
    """Return what training would call a file's unnamed bands, or nothing if that is not known."""
    statistics = zip(card.bands, zip(card.mean, card.std, strict=True), strict=True)
    if count == len(MULTISPECTRAL.bands) and set(statistics) <= MULTISPECTRAL.bands.items():
        return tuple(MULTISPECTRAL.bands)
    stored = card.tiles.stored_bands if card.tiles else count
    if not card.tiles and set(card.bands) == set(default_names(len(card.bands))):
        stored = len(card.bands)
    if count == stored and set(card.bands) <= set(default_names(count)):
        return default_names(count)
    return card.bands if count == len(card.bands) else ()


def _place(band: str, names: Sequence[str], count: int) -> int:
    if not band.isdecimal():
        return choose("band", [band], names or default_names(count))[0]
    if not 1 <= int(band) <= count:
        raise FedXError(f"--bands asks for band {band}, and its bands are 1 to {count}")
    return int(band) - 1
