"""What `fedx data check` says about a run's data."""

from collections.abc import Generator, Iterator
from contextlib import suppress

import numpy as np
from rich.filesize import decimal

from fedx_flower.app.holdings import Holdings, enough_for
from fedx_flower.data.dataset import Dataset, Indices, TooFewError
from fedx_flower.data.outliers import find_invalid_values
from fedx_flower.data.reading import UnreadableError, read_all
from fedx_flower.data.store import StoredImages
from fedx_flower.data.validated import ValidatedImages, describe_invalid_values
from fedx_flower.errors import FedXError


def survey(holdings: Holdings) -> Iterator[str]:
    """Yield the report line by line, reading every image. Faults are raised at the end."""
    data, sites = holdings.listed, holdings.settings.data_sites or ()
    _, height, width, _ = data.images.shape
    yield f"data.name = {holdings.settings.data_name}"
    yield data.description
    yield from data.details
    yield f"{len(data.bands)} bands of {height}x{width} pixels: {', '.join(data.bands)}"
    yield f"{len(data.classes)} classes:"
    for name, count in zip(
        data.classes, class_counts(data, np.arange(len(data.labels))), strict=True
    ):
        yield f"  {count:>9,}  {name}"
    problems = list[str]()
    with suppress(FedXError):  # raised again below, unless an unreadable file is the cause
        data = holdings.get_validated_data()
    yield from _read(data, problems)
    try:
        if not problems:
            scaled = holdings.data
            yield "Normalised by these means and deviations:"
            for band, mean, std in zip(scaled.bands, scaled.mean, scaled.std, strict=True):
                yield f"  {mean:>9.4g} {std:>9.4g}  {band}"
        for client, shard in enumerate(holdings.shards):
            yield client_line(client, data, shard)
        for client, path in enumerate(sites):
            own = holdings.site(path)
            yield own.description
            blank = yield from _read(own, problems)
            if not problems:
                usable = np.setdiff1d(holdings.site_shard(path), blank)
                yield client_line(client, own, enough_for(client, usable))
    except TooFewError as error:
        yield f"Too little for a run by itself: {error}"
    except FedXError:
        if not problems:
            raise
    if problems:
        raise UnreadableError(problems)


def client_line(client: int, data: Dataset, shard: Indices) -> str:
    countries = _countries(data, shard)
    where = f", from {', '.join(countries)}" if countries else ""
    classes = f"{np.count_nonzero(class_counts(data, shard))} of {len(data.classes)} classes"
    return f"Client {client}: {len(shard):,} images, {classes}{where}"


def client_name(holdings: Holdings, client: int) -> str:
    """Name a client after its site or its countries, or else by its number."""
    if holdings.site_names:
        return holdings.site_names[client]
    if holdings.settings.data_partition == "country":
        return f"{', '.join(_countries(holdings.listed, holdings.shards[client]))} ({client})"
    return str(client)


def _countries(data: Dataset, shard: Indices) -> list[str]:
    return sorted(set(data.countries[shard]) - {""}) if data.countries is not None else []


def class_counts(data: Dataset, indices: Indices) -> Indices:
    labels = data.labels[indices]
    return labels.sum(0) if data.multi_label else np.bincount(labels, minlength=len(data.classes))


def _read(data: Dataset, problems: list[str]) -> Generator[str, None, list[int]]:
    """Read each image, and return those without valid values."""
    data = getattr(data.images, "tiles", data)
    images = data.images.stored if isinstance(data.images, ValidatedImages) else data.images
    if not isinstance(images, StoredImages):
        return []
    good, blank = 0, []
    for image, result in enumerate(read_all(images.reader, images.names, "Reading")):
        if isinstance(result, str):
            problems.append(result)
            continue
        pixels = result.pixels
        is_invalid = np.zeros(pixels.shape, bool)
        if data.mean:
            is_invalid = find_invalid_values(pixels, data.mean, data.std)
        problem = describe_invalid_values(pixels, is_invalid, result.fill_value)
        if (is_invalid | np.isnan(pixels)).all():
            blank.append(image)
            problem = problem or "is wholly no-data, and is left out."
        else:
            good += 1
        if problem:
            yield f"{images.names[image]} {problem}"
    size = decimal(len(images.names) * images.record_bytes)
    yield f"{good:,} of {len(images.names):,} images are usable. Their cache takes {size}."
    return blank
