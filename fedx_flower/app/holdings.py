"""The data that a run's settings describe, and who holds which of it. Nothing here needs torch."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from fedx_flower.app.settings import Settings
from fedx_flower.data import eurosat
from fedx_flower.data.bigearthnet import load_bigearthnet
from fedx_flower.data.dataset import Dataset, Indices, TooFewError
from fedx_flower.data.demo import load_demo
from fedx_flower.data.folder import Holder, load_folder
from fedx_flower.data.folder.statistics import check_units, measured
from fedx_flower.data.mosaic import mosaics
from fedx_flower.data.partition import client_shards, country_shards, split_reference
from fedx_flower.data.schema import Schema
from fedx_flower.data.store import StoredImages
from fedx_flower.data.validated import ValidatedImages, get_value_warnings
from fedx_flower.errors import FedXError

DEFAULT_ALPHA = 0.5


class Holdings:
    """Each part is loaded when first used, so that a site never looks for the server's files.

    Args:
        schema: At a client, the server's. The server itself takes it from its data.
    """

    def __init__(self, settings: Settings, schema: Schema | None = None) -> None:
        self.settings, self._given = settings, schema
        self.by_site = settings.data_partition == "site"
        self._sites: dict[Path, Dataset] = {}
        self._site_shards: dict[Path, Indices] = {}

    @cached_property
    def site_names(self) -> Sequence[str]:
        """Those of the sites' folders. A deployment sets its own."""
        names = [site.name for site in self.settings.data_sites or ()]
        if len(set(names)) == len(names):
            return names
        return [f"{name} ({client})" for client, name in enumerate(names)]

    @cached_property
    def listed(self) -> Dataset:
        """What `data.path` holds, with no image decoded yet."""
        settings = self.settings
        name, path, bands = settings.data_name, settings.data_path, settings.data_bands
        if name == "demo":
            return load_demo(settings.seed)
        if name.startswith("eurosat"):
            variant = eurosat.MULTISPECTRAL if name == "eurosat-ms" else eurosat.COLOUR
            data = eurosat.load_eurosat(path, settings.seed, variant, bands)
            return mosaics(data) if name == "eurosat-mosaic" else data
        if path is None:
            raise FedXError(f"data.name is {name}, which is not downloaded. Set data.path.")
        if name == "bigearthnet":
            return load_bigearthnet(path, bands, settings.data_countries, settings.data_seasons)
        return self._folder(path, "server" if self.by_site else "everyone", self._given)

    @cached_property
    def data(self) -> Dataset:
        data = self.checked
        return (
            data if data.mean else measured(data, data.splits["val" if self.by_site else "train"])
        )

    def restore_statistics(self, schema: Schema) -> None:
        """Normalize with the statistics of `schema`, unless the tiles now have other bands."""
        data = self.checked
        if isinstance(data.images, StoredImages) and data.bands == schema.bands:
            images = ValidatedImages(data.images, schema.mean, schema.std)
            self.data = replace(data, images=images, mean=schema.mean, std=schema.std)
            check_units(self.data, data.splits["val"])

    def get_validated_data(self) -> Dataset:
        """Return `data` or, if it is too small for a run, validate it by its own statistics."""
        try:
            return self.data
        except TooFewError:
            data = self.listed
            return data if data.mean else measured(data, np.arange(len(data.labels)))

    @property
    def checked(self) -> Dataset:
        data = self.listed
        needed = ["val", "test"] if self.by_site else data.splits
        if any(len(data.splits[split]) < 2 for split in needed):
            raise TooFewError(f"Each split needs 2 images or more. {data.description}")
        if len(data.classes) < 2:
            raise TooFewError(f"A run needs 2 classes or more, not only {data.classes[0]}.")
        return data

    @cached_property
    def schema(self) -> Schema:
        return self._given or Schema.of(self.data)

    @cached_property
    def shards(self) -> list[Indices]:
        """Each client's part of the training split. Sites have their own data instead."""
        settings = self.settings
        if self.by_site:
            return []
        data, fraction, seed = self.checked, settings.data_fraction, settings.seed
        if settings.data_partition == "country":
            return country_shards(data, settings.clients, fraction=fraction, seed=seed)
        skewed = settings.data_partition == "dirichlet"
        alpha = (settings.data_alpha or DEFAULT_ALPHA) if skewed else None
        return client_shards(data, settings.clients, fraction=fraction, alpha=alpha, seed=seed)

    @cached_property
    def reference(self) -> Indices:
        return self._held_out()[0]

    @cached_property
    def validation(self) -> Indices:
        return self._held_out()[1]

    def _held_out(self) -> tuple[Indices, Indices]:
        return split_reference(self.data, self.settings.data_reference, self.settings.seed)

    def shard(self, client: int, site: Path | None = None) -> tuple[Dataset, Indices]:
        """Return a client's data and its usable images there. `site` is the node's own folder."""
        data, indices = self._get_assigned_images(client, site)
        return data, enough_for(client, data.prepare(indices))

    def _get_assigned_images(self, client: int, site: Path | None) -> tuple[Dataset, Indices]:
        sites = self.settings.data_sites
        if site and not self.by_site:
            raise FedXError(
                f"This node has its own data, {site}, which needs data.name=folder and "
                "data.partition=site."
            )
        if not self.by_site:
            data, indices = self.data, self.shards[client]
        elif site := site or (sites[client] if sites else None):
            data, indices = self.site(site), self.site_shard(site)
        else:
            raise FedXError(
                "data.partition is site, and this client has no folder. Set data.sites, or start "
                "its SuperNode with --node-config \"data.path='FOLDER'\"."
            )
        return data, indices

    def site(self, path: Path) -> Dataset:
        """Return what a site's folder holds, in the server's terms, with no image decoded yet."""
        if path not in self._sites:
            self._sites[path] = self._folder(path, "site", self.schema)
        return self._sites[path]

    def site_shard(self, path: Path) -> Indices:
        """Return the tiles that a site trains on, once a sample has shown their units."""
        if path not in self._site_shards:
            data, settings = self.site(path), self.settings
            check_units(data, data.splits["train"])
            shards = client_shards(data, 1, fraction=settings.data_fraction, seed=settings.seed)
            self._site_shards[path] = shards[0]
        return self._site_shards[path]

    def prepare(self, *, clients: bool) -> int:
        """Decode the server's images, and the clients' too if asked. Count the blank ones."""
        required = self._get_required_indices(clients=clients)
        self.checked.prepare(required)  # before the statistics, to name all unreadable files
        data = self.data
        blank = len(required) - len(data.prepare(required))
        if any(len(data.prepare(data.splits[split])) < 2 for split in ("val", "test")):
            raise FedXError("The validation or the test tiles are wholly no-data.")
        for client in range(self.settings.clients if clients else 0):
            self.shard(client)
        return blank

    def get_value_warnings(self, *, clients: bool) -> list[str]:
        """Return a line for each image that `prepare` decodes and that has invalid values."""
        warnings = get_value_warnings(self.data, self._get_required_indices(clients=clients))
        for client in range(self.settings.clients if clients and self.by_site else 0):
            warnings += self.get_shard_warnings(client)
        return warnings

    def get_shard_warnings(self, client: int, site: Path | None = None) -> list[str]:
        """Return a line for each image of a client that has invalid values."""
        return get_value_warnings(*self._get_assigned_images(client, site))

    def _get_required_indices(self, *, clients: bool) -> Indices:
        splits, shards = self.checked.splits, self.shards if clients else []
        return np.concatenate([splits["val"], splits["test"], *shards])

    def by_country(self) -> "Holdings":
        """Return the same data with a client for each country, if it names its countries."""
        data = self.listed
        countries = [""] if data.countries is None else data.countries[data.splits["train"]]
        if self.by_site or not all(countries) or len(set(countries)) < 2:
            return self
        clients = min(len(set(countries)), max(1, len(countries) // 2))
        changes = {"data_partition": "country", "clients": clients}
        other = Holdings(self.settings.model_copy(update=changes))
        other.listed = data
        return other

    def _folder(self, path: Path, holder: Holder, schema: Schema | None) -> Dataset:
        settings = self.settings
        return load_folder(
            path,
            settings.seed,
            holder=holder,
            schema=schema,
            bands=settings.data_bands,
            side=settings.data_size,
            nodata=settings.data_nodata,
        )


def enough_for(client: int, usable: Indices) -> Indices:
    if len(usable) < 2:
        raise FedXError(f"Client {client} has under 2 tiles that are not wholly no-data.")
    return usable
