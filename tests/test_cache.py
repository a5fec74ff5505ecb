"""The cache's permissions and checksums."""

import os
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from tile_files import write_class_directories

from fedx_flower.data import reading
from fedx_flower.data.folder import load_folder
from fedx_flower.data.source import Source
from fedx_flower.errors import FedXError

EXPECTED_VALUES = list(range(10))
ENTRY_NAME = "0123456789abcdef" * 2


@pytest.fixture
def tiles(tmp_path):
    return write_class_directories(tmp_path / "tiles")


@pytest.fixture
def tar(tiles):
    return Path(shutil.make_archive(tiles, "gztar", tiles))


def read_values(data):
    return data.images[np.arange(len(data.labels))].mean((1, 2, 3)).tolist()


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def flip_bit(path, fraction=0.5):
    content = bytearray(path.read_bytes())
    content[int(fraction * (len(content) - 1))] ^= 0x10
    path.write_bytes(content)


@pytest.mark.parametrize("umask", [0o000, 0o022])
def test_entries_are_private_in_a_shared_directory_that_keeps_its_mode(tar, cache, umask):
    cache.chmod(0o1777)
    previous_umask = os.umask(umask)
    try:
        read_values(load_folder(tar, 0))
    finally:
        os.umask(previous_umask)
    assert get_mode(cache) == 0o1777
    assert [get_mode(path) for path in cache.iterdir()] == [0o700, 0o700]
    assert not any(get_mode(path) & 0o077 for path in cache.glob("images-*/*/*"))


def test_earlier_versions_become_private_and_other_files_keep_their_modes(tiles, cache):
    ours = [f"images-v1/{ENTRY_NAME}.npy", f"images-v2/{ENTRY_NAME}/records", "eurosat/EuroSAT.zip"]
    ours.append(f"unpacked-v2/{ENTRY_NAME}/lock")
    others = ["notes.txt", "images-v2/holiday/1.jpg", "eurosat/notes.txt", "linked/1.jpg"]
    for path in map(cache.joinpath, ours + others):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    for path in cache.rglob("*"):
        path.chmod(0o755)
    (cache / "images-v2" / ("f" * 32)).symlink_to(cache / "linked")
    load_folder(tiles, 0)
    assert {get_mode(cache / name) for name in ours} == {0o700}
    assert get_mode(cache / "unpacked-v2" / ENTRY_NAME) == 0o700
    assert {get_mode(cache / name) for name in [*others, "linked", "eurosat"]} == {0o755}


def test_a_cache_directory_of_another_user_is_refused(tiles, cache, monkeypatch):
    other_uid = os.geteuid() + 1
    (directory := cache / f"images-v3-user{other_uid}").mkdir()
    directory.chmod(0o777)
    monkeypatch.setattr(os, "geteuid", lambda: other_uid)
    with pytest.raises(FedXError, match=f"{directory} belongs to another user"):
        load_folder(tiles, 0)
    assert get_mode(directory) == 0o777


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.sampled_from(["index", "records"]), st.floats(0, 1))
def test_a_flipped_bit_in_the_store_changes_no_pixel_or_range(tiles, cache, name, fraction):
    shutil.rmtree(cache)
    read_values(running := load_folder(tiles, 0))
    flip_bit(next(cache.rglob(name)), fraction)
    assert read_values(fresh := load_folder(tiles, 0)) == EXPECTED_VALUES
    assert fresh.images.entries.tobytes() == running.images.entries.tobytes()
    assert read_values(running) == EXPECTED_VALUES


def test_a_repaired_record_is_not_decoded_again(tiles, cache, monkeypatch):
    read_values(data := load_folder(tiles, 0))
    flip_bit(next(cache.rglob("records")))
    read_values(data)
    fresh = load_folder(tiles, 0)
    monkeypatch.delattr(Source, "read")
    assert read_values(fresh) == EXPECTED_VALUES


@pytest.mark.parametrize("change", [Path.unlink, Image.new("L", (8, 8), 99).save])
def test_a_corrupt_record_without_its_source_is_an_error(tiles, cache, change):
    read_values(data := load_folder(tiles, 0))
    flip_bit(next(cache.rglob("records")), 0)
    change(tiles / "crop/00.png")
    with pytest.raises(FedXError, match=r"is corrupt.*crop/00\.png"):
        read_values(data)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("03.png", Image.new("L", (8, 8), 99).save),
        ("03.png", Path.unlink),
        ("03.png", lambda path: shutil.copy(path, path.with_name("extra.png"))),
        ("water", shutil.rmtree),
        ("done", shutil.rmtree),
        ("checksums", flip_bit),
    ],
)
def test_a_damaged_unpacked_tar_is_unpacked_again(tar, cache, pattern, damage):
    Source.at(tar)
    damage(next(cache.rglob(pattern)))
    assert read_values(load_folder(tar, 0)) == EXPECTED_VALUES


def test_worker_processes_repair_an_unpacked_tar(tar, cache, monkeypatch):
    monkeypatch.setattr(reading, "_TIMED", 1)
    monkeypatch.setattr(reading, "WORTH_A_POOL", 0)
    monkeypatch.setattr(reading.loky, "cpu_count", lambda: 2)
    data = load_folder(tar, 0)
    flip_bit(next(cache.rglob("07.png")))
    assert read_values(data) == EXPECTED_VALUES


def test_a_damaged_unpacked_zip_member_is_unpacked_again(tiles):
    source = Source.at(Path(shutil.make_archive(tiles, "zip", tiles)))
    flip_bit(source.on_disk("crop/01.png"))
    assert source.on_disk("crop/01.png").read_bytes() == (tiles / "crop/01.png").read_bytes()
