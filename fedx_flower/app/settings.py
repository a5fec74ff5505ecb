"""Every setting of a run, checked in one place. docs/settings.md describes them."""

import os
import re
from collections.abc import Mapping
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, Self, get_args

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import ErrorDetails

from fedx_flower.app.settings_file import (
    ALTERNATIVES,
    as_items,
    as_path,
    find_file,
    lay_over,
    nearest,
    read_table,
    with_paths,
)
from fedx_flower.errors import FedXError

_ELSEWHERE = {
    "out": "--out",
    "resume": "--resume",
    "preset": "fedx run PRESET",
    "num-supernodes": "clients",
}
_MAX_ERRORS_SHOWN = 20
_TABLES = ("data", "model", "prune", "baseline", "wire", "train")
LISTS = ("data.bands", "data.countries", "data.seasons", "data.sites")
_OF_FEDX = ("wire.", "prune.scorer", "prune.scope", "prune.warmup", "prune.repair")
_IGNORED_BY = {
    "fedx": ("baseline.",),
    "fedavg": ("baseline.", "prune."),
    **dict.fromkeys(["feddst", "prunefl"], _OF_FEDX),
    **dict.fromkeys(["feddip", "lotteryfl"], (*_OF_FEDX, "baseline.share")),
}
_BASELINE_RATE = 0.8
"""Where none is given. It is that of FedDST's examples."""
_ONLY_FOR = {
    "data.bands": ("eurosat", "eurosat-ms", "eurosat-mosaic", "bigearthnet", "folder"),
    **dict.fromkeys(["data.countries", "data.seasons"], ("bigearthnet",)),
    **dict.fromkeys(["data.size", "data.nodata", "data.sites"], ("folder",)),
}


def _key(field: str) -> str:
    """Spell a field as users do: `train_batch_size` is `train.batch-size`."""
    table, _, rest = field.partition("_")
    key = f"{table}.{rest}" if table in _TABLES else field
    return key.replace("_", "-")


def _choices(annotation: Any) -> list[Any]:
    """List the types or literal values that a field takes, other than None."""
    if parts := [part for part in get_args(annotation) if part is not ...]:
        return [choice for part in parts for choice in _choices(part)]
    return [] if annotation is type(None) else [annotation]


class Settings(BaseModel):
    """The defaults are the demo."""

    model_config = ConfigDict(
        alias_generator=_key, extra="forbid", frozen=True, allow_inf_nan=False
    )

    method: Literal["fedx", "fedavg", "feddst", "feddip", "lotteryfl", "prunefl"] = "fedx"
    num_server_rounds: int = Field(10, ge=1)
    clients: int = Field(2, ge=1, le=1000)
    fraction_train: float = Field(1.0, gt=0, le=1)
    quorum: float = Field(0.5, ge=0, le=1)
    round_timeout: float = Field(12 * 3600, gt=0, le=12 * 3600)  # Flower's messages live no longer
    seed: int = Field(0, ge=0, lt=2**32)

    data_name: Literal[
        "demo", "eurosat", "eurosat-ms", "eurosat-mosaic", "bigearthnet", "folder"
    ] = "demo"
    data_path: Path | None = None
    data_bands: tuple[str, ...] | None = None
    data_countries: tuple[str, ...] | None = None
    data_seasons: tuple[Literal["spring", "summer", "autumn", "winter"], ...] | None = None
    data_size: int | None = Field(None, ge=8, le=1024)
    data_nodata: float | None = None
    data_sites: tuple[Path, ...] | None = None
    data_partition: Literal["iid", "dirichlet", "country", "site"] = "iid"
    data_alpha: float | None = Field(None, gt=0)
    data_fraction: float = Field(1.0, gt=0, le=1)
    data_reference: int = Field(500, ge=1)

    model_name: str = Field("resnet6", min_length=1)
    model_pretrained: bool = False

    prune_scorer: Literal["lrp", "ig", "magnitude", "random"] = "lrp"
    prune_scope: Literal["layer", "global", "budget"] | None = None
    prune_rate: float | None = Field(None, ge=0, lt=1)
    prune_quantile: float | None = Field(None, ge=0, lt=1)
    prune_warmup: int | None = Field(None, ge=0)
    prune_repair: bool | None = None

    baseline_every: float | None = Field(None, ge=0, le=1)
    baseline_until: float | None = Field(None, gt=0, le=1)
    baseline_share: float | None = Field(None, ge=0, lt=1)

    wire_ratio: float | None = Field(None, ge=1)
    wire_budget: ByteSize | None = Field(None, gt=0)

    train_lr: float | None = Field(None, gt=0)
    train_batch_size: int = Field(64, ge=2)
    train_epochs: int = Field(1, ge=1)
    train_device: Literal["auto", "cpu", "cuda"] = "auto"
    train_precision: Literal["auto", "float32", "bfloat16"] = "auto"

    @field_validator("*", mode="before")
    @classmethod
    def _read_as_typed(cls, value: Any, info: Any) -> Any:
        types = _choices(cls.model_fields[info.field_name].annotation)
        if isinstance(value, bool) and bool not in types:
            raise ValueError("true and false are not valid here")
        is_choice = isinstance(types[0], str)
        if _key(info.field_name) in LISTS:
            items = [item.lower() if is_choice else item for item in as_items(value)]
            if [item.lower() for item in items] != ["all"]:
                return items or None
            if (info.field_name, info.data.get("data_name")) == ("data_bands", "bigearthnet"):
                from fedx_flower.data.bigearthnet.nomenclature import BANDS  # needs numpy

                return list(BANDS)  # the one list whose default is not all
            return None
        return value.strip().lower() if is_choice and isinstance(value, str) else value

    @field_validator("wire_budget", mode="before")
    @classmethod
    def _refuse_separators(cls, size: Any) -> Any:
        # pydantic would read as far as it can, and take 80,000 for 80.
        if isinstance(size, str) and not re.fullmatch(r"\s*\d*\.?\d+\s*[A-Za-z]*\s*", size):
            raise ValueError("write it without separators, as 80000, 80kB or 1.5MB")
        return size

    @field_validator("data_path", "data_sites")
    @classmethod
    def _make_absolute(cls, given: Any) -> Any:
        if isinstance(given, tuple):
            return tuple(map(cls._make_absolute, given))
        if drive := re.search(r"(^|/)([A-Za-z]:)[/\\]", str(given)) if os.name != "nt" else None:
            raise ValueError(f"{drive[2]} is a Windows drive. Under WSL, C: is /mnt/c")
        return given and as_path(given).absolute()

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for first, second in ALTERNATIVES:
            if {first, second} <= self.as_keys().keys():
                raise ValueError(f"Give {first} or {second}, not both.")
        if self.method == "fedx" and (self.prune_warmup or 0) >= self.num_server_rounds:
            raise ValueError(
                f"prune.warmup ({self.prune_warmup}) must be below num-server-rounds "
                f"({self.num_server_rounds}), so that training follows the cut."
            )
        if self.data_name == "demo" and self.data_path is not None:
            raise ValueError("data.path is set, but data.name is demo. Set data.name too.")
        for key, names in _ONLY_FOR.items():
            if key in self.as_keys() and self.data_name not in names:
                raise ValueError(f"{key} is set, but data.name is not {' or '.join(names)}.")
        if self.data_partition == "site" and self.data_name != "folder":
            raise ValueError("data.partition is site, but data.name is not folder.")
        if self.data_sites:
            self._check_sites(self.data_sites)
        if self.data_alpha is not None and self.data_partition != "dirichlet":
            raise ValueError("data.alpha is set, but data.partition is not dirichlet.")
        if self.model_pretrained and self.model_name in ("resnet6", "resnet12"):
            raise ValueError(
                f"{self.model_name} has no pretrained weights. Set model.pretrained=false."
            )
        return self

    def _check_sites(self, sites: tuple[Path, ...]) -> None:
        if self.data_partition != "site" or len(sites) != self.clients:
            raise ValueError(f"data.sites needs data.partition=site and clients={len(sites)}.")
        paths = sorted(path.resolve() for path in (*sites, self.data_path) if path)
        for outer, inner in pairwise(paths):  # paths sort by their parts, so a parent comes first
            if inner.is_relative_to(outer):
                raise ValueError(f"{inner} lies in {outer}, so tiles would serve twice.")

    def as_keys(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude_none=True)

    def in_effect(self) -> dict[str, Any]:
        """Return the keys that the method heeds."""
        keys, ignored = self.as_keys(), _IGNORED_BY[self.method]
        if self.method not in ("fedx", "fedavg") and self.prune_quantile is None:
            keys.setdefault("prune.rate", _BASELINE_RATE)
        return {key: value for key, value in keys.items() if not key.startswith(ignored)}


KEYS = {_key(name): field for name, field in Settings.model_fields.items()}


def load_settings(source: str, overrides: Mapping[str, Any]) -> Settings:
    """Lay `overrides` over a preset or a TOML file."""
    path = find_file(source)
    values = {k: v for k, v in read_table(path).items() if v != "" or k not in KEYS}
    overrides = {key.lower(): value for key, value in overrides.items()}
    try:
        return Settings.model_validate(lay_over(with_paths(values, path.parent), overrides))
    except ValidationError as error:
        raise FedXError("\n".join(map(_explain, error.errors()[:_MAX_ERRORS_SHOWN]))) from None


def from_run_config(run_config: Mapping[str, Any]) -> Settings:
    """Read the settings of `flwr run`, where an empty string leaves a key to the preset."""
    given = {key: value for key, value in run_config.items() if value != ""}
    given = {key: value for key, value in given.items() if key not in ("out", "resume")}
    return load_settings(str(given.pop("preset", "demo")), given)


def _explain(error: ErrorDetails) -> str:
    problem = error["msg"].removeprefix("Value error, ")
    if not error["loc"]:
        return problem
    key, value = str(error["loc"][0])[:200], str(error["input"])[:200]
    if key in _ELSEWHERE:
        return f"{key} is not a setting. Use {_ELSEWHERE[key]}."
    if key not in KEYS:
        under_table = [known for known in KEYS if known.endswith(f".{key}")]
        return f"{key} is not a setting.{nearest(key, under_table or KEYS)}"
    if error["type"] == "literal_error":
        return f"{key} = {value}: {problem}.{nearest(value, _choices(KEYS[key].annotation))}"
    return f"{key} = {value}: {problem}."
