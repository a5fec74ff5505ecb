"""Atomic writes and private permissions."""

import errno
import os
from pathlib import Path

import pytest
from file_limits import get_mode, limit_file_size, set_umask, snapshot_directory

from fedx_flower.files import remove_drafts, restrict_to_owner, write_atomically, write_files
from fedx_flower.run_files import is_unused_directory, restrict_run_directory

WRITERS = [write_atomically, lambda path, data: write_files(path.parent, {path.name: data})]


@pytest.mark.parametrize("write", WRITERS)
def test_a_failed_write_names_the_output_and_changes_nothing(tmp_path, write):
    path = tmp_path / ("é" * 125)
    write(path, b"old")
    with pytest.raises(OSError, match="too large") as raised, limit_file_size(1000):
        write(path, bytes(2000))
    assert raised.value.filename == str(path)
    assert snapshot_directory(tmp_path) == {path: b"old"}


@pytest.mark.parametrize("write", WRITERS)
def test_interleaved_writers_use_separate_drafts(tmp_path, monkeypatch, write):
    def run_second_writer(_descriptor):
        monkeypatch.undo()
        write(tmp_path / "out", b"second")

    monkeypatch.setattr(os, "fsync", run_second_writer)
    write(tmp_path / "out", b"first")
    assert snapshot_directory(tmp_path) == {tmp_path / "out": b"first"}


@pytest.mark.parametrize("write", WRITERS)
def test_a_replacement_is_no_more_readable_than_the_old_file(tmp_path, write):
    with set_umask(0o022):
        write(tmp_path / "out", b"old")
        assert get_mode(tmp_path / "out") == 0o644
        (tmp_path / "out").chmod(0o640)
        write(tmp_path / "out", b"new")
    assert get_mode(tmp_path / "out") == 0o640


@pytest.mark.parametrize("failing_index", range(5))
def test_a_failed_rename_restores_the_whole_set(tmp_path, monkeypatch, failing_index):
    write_files(tmp_path, {"main": b"old", "changed": b"old", "deleted": b"old"})
    expected, indices, replace = snapshot_directory(tmp_path), iter(range(99)), Path.replace

    def replace_or_fail(source, target):
        if next(indices) == failing_index:
            raise OSError(errno.ENOSPC, "No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_or_fail)
    contents = {"main": b"new", "changed": b"new", "deleted": None, "added": b"new"}
    with pytest.raises(OSError, match="No space"):
        write_files(tmp_path, contents)
    assert snapshot_directory(tmp_path) == expected
    write_files(tmp_path, contents)
    assert snapshot_directory(tmp_path) == {tmp_path / k: v for k, v in contents.items() if v}


def test_a_failed_write_removes_the_directories_that_it_created(tmp_path):
    with pytest.raises(OSError, match="too large"), limit_file_size(1000):
        write_files(tmp_path / "a" / "b", {"out": bytes(2000)})
    assert not snapshot_directory(tmp_path)


def test_locks_and_drafts_do_not_make_a_directory_used(tmp_path):
    for name in ".lock", ".checkpoint.fedx.lock", ".settings.toml.part", ".settings.toml.1f.part":
        (tmp_path / name).touch()
    assert is_unused_directory(tmp_path, "settings.toml")
    (tmp_path / ".video.part").touch()
    assert not is_unused_directory(tmp_path, "settings.toml")
    remove_drafts(tmp_path / "settings.toml")
    assert [path.name for path in tmp_path.glob("*.part")] == [".video.part"]


@pytest.mark.parametrize(
    ("situation", "expected_mode"),
    [("run only", 0o700), ("other files", 0o755), ("working directory", 0o755)],
)
def test_an_existing_run_becomes_private(tmp_path, monkeypatch, situation, expected_mode):
    run, names = tmp_path / "run", ["settings.toml", "cut.json", ".checkpoint.fedx.part"]
    with set_umask(0o022):
        run.mkdir()
        for path in tmp_path / "outside", *(run / name for name in names):
            path.touch()
        if situation == "other files":
            (run / "notes.txt").touch()
    (run / "report.html").symlink_to(tmp_path / "outside")
    monkeypatch.chdir(run if situation == "working directory" else tmp_path)
    restrict_run_directory(run)
    assert {get_mode(run / name) for name in names} == {0o600}
    assert (get_mode(run), get_mode(tmp_path / "outside")) == (expected_mode, 0o644)


def test_foreign_and_read_only_files_keep_their_modes(tmp_path, monkeypatch):
    def fail_chmod(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    tmp_path.chmod(0o755)
    for patch in (os, "geteuid", lambda: os.getuid() + 1), (Path, "chmod", fail_chmod):
        with monkeypatch.context() as context:
            context.setattr(*patch)
            assert not restrict_to_owner(tmp_path)
    assert get_mode(tmp_path) == 0o755
