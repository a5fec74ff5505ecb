import hashlib
import shutil
import threading
import zipfile
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import rasterio
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from fedx_flower.data import eurosat
from fedx_flower.data.dataset import SPLITS, Dataset, seeded_splits
from fedx_flower.data.demo import load_demo
from fedx_flower.data.eurosat import CLASSES, MULTISPECTRAL, load_eurosat
from fedx_flower.data.mosaic import mosaics
from fedx_flower.data.partition import client_shards, country_shards, split_reference
from fedx_flower.errors import FedXError

NUMBERS = {"train": [1, 2, 10], "val": [3], "test": [4]}


@pytest.fixture
def tiles(tmp_path):
    """A small EuroSAT in the real layout. A tile's red is its class, its green its number."""
    root = tmp_path / "data" / "EuroSAT_RGB"
    for label, name in enumerate(CLASSES):
        (root / name).mkdir(parents=True)
        for number in 1, 2, 3, 4, 10:
            tile = Image.new("RGB", (64, 64), (20 * label, 20 * number, 0))
            tile.save(root / name / f"{name}_{number}.jpg", quality=100)
    return root


def write_lists(folder, line_end="\n", encoding="utf-8"):
    for split, numbers in NUMBERS.items():
        lines = [f"{name}_{number}.jpg{line_end}" for name in CLASSES for number in numbers]
        (folder / f"eurosat-{split}.txt").write_bytes("".join(lines).encode(encoding))


def zipped(tiles):
    shutil.make_archive(tiles, "zip", tiles.parent, tiles.name)
    return tiles.with_suffix(".zip")


def pixels(data):
    return data.images[np.arange(len(data.labels))]


def assert_standard(data):
    colours = np.rint(pixels(data)[:, 0, 0] / 20)
    assert (colours[:, 0] == data.labels).all()
    for split, numbers in NUMBERS.items():
        assert sorted(colours[data.splits[split], 1]) == sorted(numbers * 10)


@pytest.mark.parametrize("given_as", [lambda t: t, lambda t: t.parent, zipped])
def test_a_folder_its_parent_and_the_zip_give_the_listed_split(tiles, given_as):
    write_lists(tiles.parent)
    data = load_eurosat(given_as(tiles), seed=0)
    assert_standard(data)
    assert "PARTIAL, 50 of 27,000" in data.description


def test_files_as_people_keep_them_change_nothing(tiles, tmp_path):
    write_lists(tiles, "\r\n\r\n", "utf-8-sig")
    (tiles / "Forest" / "._Forest_1.jpg").write_text("a resource fork")
    (tiles / "Forest" / "Thumbs.db").touch()
    (tiles / "River" / "River_1.jpg").rename(tiles / "River" / "River_1.JPG")
    (tiles / "Highway").rename(tmp_path / "elsewhere")
    (tiles / "Highway").symlink_to(tmp_path / "elsewhere")
    assert_standard(load_eurosat(tiles, seed=0))


def test_tiles_that_no_list_names_are_counted(tiles):
    write_lists(tiles)
    (tiles / "eurosat-train.txt").write_text("Forest_1.jpg")
    assert "(1 train, 10 validation, 10 test); 29 tiles" in load_eurosat(tiles, 0).description


def test_without_lists_the_split_is_seeded_and_says_so(tiles):
    first, again, other = (load_eurosat(tiles, seed) for seed in (1, 1, 2))
    assert "no split lists" in first.description
    np.testing.assert_equal(first.splits, again.splits)
    assert (first.splits["test"] != other.splits["test"]).any()
    assert sorted(np.concatenate(list(first.splits.values()))) == list(range(50))


def test_tiles_are_decoded_once_and_again_when_a_file_changes(tiles, monkeypatch):
    pixels(load_eurosat(tiles, 0))
    with monkeypatch.context() as patch:
        patch.delattr(eurosat, "decode")
        assert pixels(load_eurosat(tiles, 0))[0, 0, 0, 2] < 5
    Image.new("RGB", (64, 64), (0, 0, 255)).save(tiles / "AnnualCrop" / "AnnualCrop_1.jpg")
    assert pixels(load_eurosat(tiles, 0))[0, 0, 0, 2] > 250


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "does not exist"),
        (lambda t: [shutil.rmtree(t / name) for name in CLASSES], "holds no EuroSAT"),
        (lambda t: (t / "River/River_2.jpg").write_text("?"), "Cannot read River/River_2.jpg"),
        (lambda t: Image.new("RGB", (8, 8)).save(t / "River/River_2.jpg"), r"River_2.*\(8, 8, 3"),
        (lambda t: shutil.copytree(t / "River", t / "copy"), "twice"),
        (lambda t: (t.parent / "eurosat-val.txt").unlink(), "not eurosat-val.txt"),
        (lambda t: (t.parent / "eurosat-val.txt").write_text("River_4.jpg"), "both the val and"),
        (lambda t: (t.parent / "eurosat-val.txt").write_text("<html>"), "no EuroSAT tile"),
    ],
)
def test_bad_data_is_named(tiles, spoil, message):
    write_lists(tiles.parent)
    spoil(tiles)
    with pytest.raises(FedXError, match=message):
        pixels(load_eurosat(tiles, 0))


@pytest.fixture
def mirror(tiles, monkeypatch):
    """Serve the small EuroSAT on loopback, in place of the real addresses."""
    write_lists(tiles.parent)
    zipped(tiles).rename(tiles.parent / "EuroSAT.zip")
    handler = partial(SimpleHTTPRequestHandler, directory=tiles.parent)
    with HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        downloads = {
            name: (
                f"http://127.0.0.1:{server.server_port}",
                "md5:" + hashlib.md5((tiles.parent / name).read_bytes()).hexdigest(),
            )
            for name in eurosat.DOWNLOADS.keys() - {"EuroSATallBands.zip"}
        }
        monkeypatch.setattr(eurosat, "DOWNLOADS", downloads)
        yield tiles.parent
        server.shutdown()


def test_a_download_brings_the_lists_and_happens_once(mirror, capsys):
    assert_standard(load_eurosat(None, 0))
    assert "100%" in capsys.readouterr().err
    shutil.rmtree(mirror)
    assert_standard(load_eurosat(None, 0))


def test_a_download_with_a_wrong_checksum_is_refused(mirror, cache):
    (mirror / "EuroSAT.zip").write_text("something else")
    with pytest.raises(FedXError, match=r"(?s)MD5.*data\.path"):
        load_eurosat(None, 0)
    assert not list(cache.rglob("*.zip"))


def test_the_real_archive_has_the_standard_split(real_data):
    data = load_eurosat(real_data / "EuroSAT_RGB.zip", 0)
    assert [len(data.splits[split]) for split in SPLITS] == [16200, 5400, 5400]
    assert np.bincount(data.labels).tolist() == [3000] * 3 + [2500] * 2 + [
        2000,
        2500,
        3000,
        2500,
        3000,
    ]
    np.testing.assert_allclose(
        data.images[np.arange(0, 27000, 29)].mean((0, 1, 2)), data.mean, atol=2
    )
    for split in SPLITS:
        checksum = hashlib.md5((real_data / f"eurosat-{split}.txt").read_bytes()).hexdigest()
        assert eurosat.DOWNLOADS[f"eurosat-{split}.txt"][1] == f"md5:{checksum}"


@pytest.mark.parametrize(
    "folder",
    ["EuroSAT_MS", "ds/images/remote_sensing/otherDatasets/sentinel_2/tif", "EuroSATallBands"],
)
def test_thirteen_bands_equal_gdals_in_each_layout(real_data, tmp_path, folder):
    with (
        zipfile.ZipFile(real_data / "EuroSAT_MS-sample.zip") as sample,
        zipfile.ZipFile(tmp_path / "ms.zip", "w") as archive,
    ):
        names = sorted(sample.namelist(), key=str.lower)
        for name in names:
            archive.writestr(name.replace("EuroSAT_MS", folder), sample.read(name))
        # Kaggle's copy also has these.
        archive.writestr(f"{folder}/SeaLake/Bombay_000000.tif", sample.read(name))
        archive.writestr("EuroSAT/Forest/Forest_1.jpg", "the RGB tile")
    data = load_eurosat(tmp_path / "ms.zip", 0, MULTISPECTRAL)
    chosen = load_eurosat(tmp_path / "ms.zip", 0, MULTISPECTRAL, ["b8a", "B4"])
    assert "PARTIAL, 103 of 27,000" in data.description
    assert (chosen.bands, chosen.mean) == (("B8A", "B04"), (2594.14, 947.63))
    for name, label, whole, part in zip(
        names, data.labels, pixels(data), pixels(chosen), strict=True
    ):
        with rasterio.open(f"zip://{real_data}/EuroSAT_MS-sample.zip!/{name}") as file:
            np.testing.assert_equal(whole, file.read().transpose(1, 2, 0))
        np.testing.assert_equal(part, whole[..., [12, 3]])
        assert f"/{CLASSES[label]}/" in name


def test_a_mosaic_has_four_tiles_of_its_own_split_and_their_classes():
    tiles = replace(labelled(), images=np.arange(1000).repeat(6).reshape(1000, 2, 3, 1))
    data = mosaics(tiles)
    for split in SPLITS:
        images = data.images[data.splits[split]]
        corners = images[:, ::2, ::3, 0]
        np.testing.assert_equal(images[..., 0], corners.repeat(2, 1).repeat(3, 2))
        assert sorted(corners.ravel()) == tiles.splits[split].tolist()
        for members, row in zip(corners, data.labels[data.splits[split]], strict=True):
            assert set(np.flatnonzero(row)) == set(tiles.labels[members.ravel()])


def test_the_demo_says_that_it_is_synthetic():
    assert "SYNTHETIC" in load_demo(0).description


def labelled():
    labels = np.arange(1000) % 5
    return Dataset(np.empty(0), labels, seeded_splits(labels, 0), tuple("abcde"), (), (), "")


@given(
    st.integers(1, 50), st.sampled_from([None, 0.01, 0.5]), st.integers(1, 999), st.integers(0, 9)
)
def test_no_image_serves_twice(clients, alpha, size, seed):
    data = labelled()
    shards = client_shards(data, clients, fraction=0.5, alpha=alpha, seed=seed)
    reference, rest = split_reference(data, size, seed)
    used = np.concatenate([*shards, reference, rest, data.splits["test"]])
    assert len(set(used)) == len(used) == 300 + 200 + 200
    assert min(map(len, shards)) >= 2
    assert len(reference) == min(size, 100)
    assert np.ptp(np.bincount(data.labels[reference], minlength=5)) <= 1


def test_dirichlet_shards_are_skewed_and_iid_ones_are_not():
    data = labelled()

    def top_share(alpha):
        shards = client_shards(data, 4, fraction=1, alpha=alpha, seed=0)
        return np.mean([np.bincount(data.labels[shard]).max() / len(shard) for shard in shards])

    assert top_share(None) < 0.3 < 0.45 < top_share(0.1)


def multi_labelled():
    labels = np.random.default_rng(0).random((1000, 5)) < [0.5, 0.4, 0.3, 0.3, 0.05]
    return replace(labelled(), labels=labels)


@given(st.integers(1, 300), st.sampled_from([1e-4, 0.5, 100]), st.integers(0, 9))
def test_multi_label_shards_are_seeded_disjoint_and_never_empty(clients, alpha, seed):
    data = multi_labelled()
    shards, again = (client_shards(data, clients, fraction=1, alpha=alpha, seed=seed) for _ in "12")
    np.testing.assert_equal(shards, again)
    assert sorted(np.concatenate(shards)) == data.splits["train"].tolist()
    assert min(map(len, shards)) >= 2


def test_multi_label_shards_are_skewed_in_labels_and_not_in_size():
    data = multi_labelled()
    iid, skewed = (client_shards(data, 4, fraction=1, alpha=a, seed=0) for a in (None, 0.5))

    def spread(shards):
        return np.std([data.labels[shard].mean(0) for shard in shards], 0).mean()

    assert spread(skewed) > 3 * spread(iid)
    assert min(map(len, skewed)) > 110


@given(st.lists(st.integers(1, 30), min_size=1, max_size=8), st.integers(1, 10))
def test_country_shards_keep_countries_together_or_apart(sizes, clients):
    sizes = [*sizes, 60]
    countries = np.array(list("ABCDEFGHI"), object)[: len(sizes)].repeat(sizes)
    data = replace(labelled(), splits={"train": np.arange(sum(sizes))}, countries=countries)
    shards = country_shards(data, clients, fraction=1, seed=0)
    assert sorted(np.concatenate(shards)) == list(range(sum(sizes)))
    assert len(shards) == clients
    assert min(map(len, shards)) >= 2
    held = [sorted(set(countries[shard])) for shard in shards]
    if min(sizes) >= 2:
        assert sum(map(len, held)) == max(clients, len(sizes))
        assert clients != len(sizes) or held == [[name] for name in "ABCDEFGHI"[:clients]]
