"""The cache of decoded images."""

import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from fedx_flower.app.holdings import Holdings
from fedx_flower.app.settings import load_settings
from fedx_flower.data import reading, store
from fedx_flower.data.folder import load_folder
from fedx_flower.data.source import Source
from fedx_flower.errors import FedXError

COUNT = 40
ALL = np.arange(COUNT)


@pytest.fixture
def folder(tmp_path):
    """A tile's pixels are its number."""
    for number in ALL:
        (tmp_path / "ab"[number // 20]).mkdir(exist_ok=True)
        Image.new("L", (8, 8), int(number)).save(tmp_path / "ab"[number // 20] / f"{number:02}.png")
    return tmp_path


@pytest.fixture
def reads(monkeypatch):
    names, read = [], Source.read
    monkeypatch.setattr(Source, "read", lambda self, name: names.append(name) or read(self, name))
    return names


def numbers(data, indices=ALL):
    return data.images[np.array(indices)].max((1, 2, 3)).tolist()


def test_only_a_changed_file_is_decoded_again_and_a_running_reader_keeps_its_images(folder, reads):
    running = load_folder(folder, 0)
    numbers(running)
    Image.new("L", (8, 8), 200).save(folder / "a/03.png")
    fresh = load_folder(folder, 0)
    reads.clear()
    assert numbers(fresh, [2, 3]) == [2, 200]
    assert reads == ["a/03.png"]
    assert numbers(running) == ALL.tolist()


def test_a_client_reads_only_its_own_shard(folder, cache, reads):
    run = load_settings("demo", {"data.name": "folder", "data.path": folder})
    schema = Holdings(run).schema
    shutil.rmtree(cache)
    reads.clear()
    data, shard = Holdings(run, schema).shard(1)
    assert numbers(data, shard) == shard.tolist()
    assert reads == [data.images.names[index] for index in shard]
    assert len(shard) == 12


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(st.permutations(ALL), st.sampled_from(["index", "records"]), st.floats(0, 1))
def test_a_build_cut_off_at_any_byte_is_finished_by_the_next(folder, cache, order, name, share):
    numbers(load_folder(folder, 0), order[:30])
    with next(cache.rglob(name)).open("r+b") as file:
        file.truncate(int(share * len(file.read())))
    assert numbers(load_folder(folder, 0), order) == order
    assert numbers(load_folder(folder, 0)) == ALL.tolist()


def test_an_interrupted_build_keeps_what_it_had_finished(folder, monkeypatch, reads):
    monkeypatch.setattr(store, "_COMMIT_BYTES", 1)
    first, second = load_folder(folder, 0), load_folder(folder, 0)
    read = Source.read

    def interrupt(self, name):
        if name == "b/30.png":
            raise KeyboardInterrupt
        return read(self, name)

    monkeypatch.setattr(Source, "read", interrupt)
    with pytest.raises(KeyboardInterrupt):
        first.prepare(ALL)
    monkeypatch.setattr(Source, "read", read)
    reads.clear()
    assert numbers(second) == ALL.tolist()
    assert len(reads) == 10


def test_two_processes_building_at_once_decode_each_image_once(folder, cache):
    code = """if True:
        import sys, pathlib, numpy
        from fedx_flower.data.folder import load_folder
        data = load_folder(pathlib.Path(sys.argv[1]), 0)
        print(flush=True), input()
        for index in numpy.arange(40)[:: int(sys.argv[2])].reshape(-1, 2):
            assert (data.images[index].max((1, 2, 3)) == index).all()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    both = [subprocess.Popen([sys.executable, "-c", code, folder, s], **pipes) for s in ("1", "-1")]
    assert [process.stdout.readline() for process in both] == [b"\n"] * 2
    for process in both:
        process.stdin.write(b"\n")
        process.stdin.close()
        process.stdout.close()
    assert [process.wait(60) for process in both] == [0, 0]
    data = load_folder(folder, 0)
    assert numbers(data) == ALL.tolist()
    assert next(cache.rglob("records")).stat().st_size == COUNT * data.images.record_bytes


def test_a_pool_of_processes_gives_the_same_images_and_errors(folder, monkeypatch, reads):
    monkeypatch.setattr(reading, "_TIMED", 1)
    monkeypatch.setattr(reading, "WORTH_A_POOL", 0)
    monkeypatch.setattr(reading.loky, "cpu_count", lambda: 2)
    (folder / "a/13.png").write_text("?")
    data = load_folder(folder, 0, side=1024)  # two images a task
    reads.clear()
    with pytest.raises(FedXError, match=r"Cannot read a/13\.png"):
        data.prepare(ALL[:14])
    assert numbers(data, ALL[:13]) == ALL[:13].tolist()
    assert reads == ["a/00.png"]


def test_a_cache_replaced_under_a_run_is_decoded_again(folder, cache):
    running = load_folder(folder, 0)
    numbers(running)
    shutil.rmtree(cache)
    numbers(load_folder(folder, 0), [5])
    assert numbers(running) == ALL.tolist()


def test_too_little_disk_is_reported_before_any_decoding(folder, monkeypatch, reads):
    data = load_folder(folder, 0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    reads.clear()
    with pytest.raises(FedXError, match=r"40 images needs 6\.6 kB.* has 1\.0 kB free"):
        data.prepare(ALL)
    assert not reads
