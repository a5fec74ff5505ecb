"""Figures and names as people read them."""

import unicodedata

METRICS = {"accuracy": "accuracy", "map_micro": "micro mAP", "map_macro": "macro mAP"}


def one_line(text: str, most: int | None = None) -> str:
    """Turn line breaks and other control characters into spaces, and shorten to `most`."""
    plain = (
        " " if unicodedata.category(c) in ("Cc", "Cs") or c in "\ufffe\uffff" else c for c in text
    )
    line = " ".join("".join(plain).split())
    return line if most is None or len(line) <= most else f"{line[: most - 1]}…"


def setting(value: object) -> str:
    """Spell a setting's value as `--set` takes it."""
    if isinstance(value, list):
        return ", ".join(map(setting, value))
    if isinstance(value, float):
        return str(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else "" if value is None else str(value)


def size(count: float) -> str:
    return _with_prefix(count, ("B", "kB", "MB", "GB", "TB", "PB"))


def amount(count: float) -> str:
    return _with_prefix(count, ("", "k", "M", "G"))


def percent(share: float, places: int = 1) -> str:
    return f"{share:.{places}%}"


def times(ratio: float) -> str:
    return f"{ratio:,.{0 if ratio >= 99.95 else 1 if ratio >= 9.995 else 2}f}x"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def _with_prefix(count: float, units: tuple[str, ...]) -> str:
    power = 0
    while count >= 999.5 and units[power + 1 :]:
        count, power = count / 1000, power + 1
    return f"{count:.3g} {units[power]}".strip()
