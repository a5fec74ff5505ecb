"""Who gets which images: the clients' shards and the server's reference set."""

import numpy as np
from numpy.typing import NDArray

from fedx_flower.data.dataset import Dataset, Indices, TooFewError, main_classes
from fedx_flower.errors import FedXError


def _training_pool(
    data: Dataset, clients: int, fraction: float, rng: np.random.Generator
) -> Indices:
    """Return `fraction` of the training split, shuffled."""
    pool = rng.permutation(data.splits["train"])
    pool = pool[: round(fraction * len(pool))]
    if len(pool) < 2 * clients:
        raise TooFewError(
            f"{len(pool)} training images are too few for {clients} clients, which need 2 each. "
            "Lower clients or raise data.fraction."
        )
    return pool


def client_shards(
    data: Dataset, clients: int, *, fraction: float, seed: int, alpha: float | None = None
) -> list[Indices]:
    """Deal `fraction` of the training split out to the clients; none goes empty-handed.

    Without `alpha` the shards are IID. With it, each class is shared out by a Dirichlet draw.
    """
    rng = np.random.default_rng(seed)
    pool = _training_pool(data, clients, fraction, rng)
    owner = np.arange(len(pool)) % clients
    free = 2 * clients  # the first two of each client stay put
    if alpha is not None and data.multi_label:
        owner[free:] = _owners_by_labels(data.labels[pool[free:]], clients, alpha, rng)
    elif alpha is not None:
        for label in range(len(data.classes)):
            members = free + np.flatnonzero(data.labels[pool[free:]] == label)
            owner[members] = rng.choice(clients, len(members), p=rng.dirichlet([alpha] * clients))
    return [np.sort(pool[owner == client]) for client in range(clients)]


def _owners_by_labels(
    labels: NDArray[np.bool_], clients: int, alpha: float, rng: np.random.Generator
) -> Indices:
    """Draw each image's client in proportion to the product of its shares of the image's classes.

    So, as with single labels, a client with next to no share of a class hardly ever sees it.
    Products differ so much that one client would take most images, so each client is also given a
    weight that evens out the expected sizes (Sinkhorn's iteration).
    """
    label_sets, set_of, counts = np.unique(labels, axis=0, return_inverse=True, return_counts=True)
    logs = label_sets @ np.log(rng.dirichlet([alpha] * clients, labels.shape[1]) + 1e-12)
    odds = np.exp(logs - logs.max(1, keepdims=True)) + 1e-100
    for _ in range(50):
        odds /= counts @ odds + 1e-100
        odds /= odds.sum(1, keepdims=True)
    owner = np.empty(len(labels), np.int64)
    for kind, chances in enumerate(odds):
        owner[set_of == kind] = rng.choice(clients, counts[kind], p=chances)
    return owner


def country_shards(data: Dataset, clients: int, *, fraction: float, seed: int) -> list[Indices]:
    """Give each country to a client, in alphabetical order.

    With too few clients the smallest countries share one; with too many the largest are divided.
    """
    pool = _training_pool(data, clients, fraction, np.random.default_rng(seed))
    if data.countries is None or not all(countries := data.countries[pool]):
        raise FedXError(
            "data.partition is country, but not every training image has one. A folder needs a "
            "country column in its labels; BigEarthNet v1 needs s1_s2_name_country_season.csv.bz2."
        )
    groups = sorted((pool[countries == country] for country in sorted(set(countries))), key=len)
    while len(groups) > clients or len(groups[0]) < 2:
        groups = sorted([np.concatenate(groups[:2]), *groups[2:]], key=len)
    parts = np.ones(len(groups), int)
    for _ in range(clients - len(groups)):
        parts[np.argmax(np.array([len(group) for group in groups]) / (parts + 1))] += 1
    shards = [np.sort(s) for g, n in zip(groups, parts, strict=True) for s in np.array_split(g, n)]
    if min(map(len, shards)) < 2:
        raise TooFewError(f"The countries have too few images for {clients} clients.")
    names = data.countries
    return sorted(shards, key=lambda shard: min(names[shard]))


def split_reference(data: Dataset, size: int, seed: int) -> tuple[Indices, Indices]:
    """Divide the validation split into a class-balanced reference set and the shuffled rest.

    The reference set takes at most half.
    """
    pool = np.random.default_rng(seed).permutation(data.prepare(data.splits["val"]))
    turn, classes = np.zeros(len(pool), dtype=int), main_classes(data.labels[pool])
    for label in np.unique(classes):
        members = classes == label
        turn[members] = np.arange(members.sum())
    chosen = np.argsort(turn, kind="stable")[: min(size, len(pool) // 2)]
    return pool[chosen], np.delete(pool, chosen)
