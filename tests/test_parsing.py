"""The TOML and JSON readers and their limits."""

import os
import tomllib

import pytest
import tomli_w
from hypothesis import given
from hypothesis import strategies as st

from fedx_flower.errors import FedXError
from fedx_flower.parsing import read_json, read_json_lines, read_toml


def read_all_lines(path, max_bytes=2**25):
    return list(read_json_lines(path, max_bytes))


@given(st.dictionaries(st.text(), st.text() | st.text("\\\"'#.[\ntU0") | st.lists(st.floats(0, 1))))
def test_valid_toml_round_trips(tmp_path_factory, values):
    path = tmp_path_factory.getbasetemp() / "round-trip.toml"
    path.write_text(tomli_w.dumps(values), "utf-8")
    assert read_toml(path) == values


@pytest.mark.parametrize("template", ['a = "\\"{}"', "a = '{}'", 'a = """\n"{}""""', "# it's {}"])
def test_strings_and_comments_do_not_count_towards_the_limits(tmp_path, template):
    text = template.format("[{" * 99 + ".x" * 99 + "9" * 2000)
    (tmp_path / "in").write_text(text)
    assert read_toml(tmp_path / "in") == tomllib.loads(text)


@pytest.mark.parametrize(
    ("read", "make_text"),
    [
        (read_toml, lambda depth: "a = " + "[" * (depth - 1) + "]" * (depth - 1)),
        (read_toml, lambda depth: "a = " + "{a = " * (depth - 1) + "1" + "}" * (depth - 1)),
        (read_toml, lambda depth: " . ".join(["'a'"] * depth) + " = 1"),
        (read_toml, lambda depth: "[" + ".".join("a" * (depth - 1)) + "]"),
        (read_json, lambda depth: '{"a":' * depth + "1" + "}" * depth),
        (read_all_lines, lambda depth: "[" * depth + "]" * depth + "\n"),
    ],
)
def test_the_nesting_limit_is_32_levels(tmp_path, read, make_text):
    path = tmp_path / "deep"
    path.write_text(make_text(32))
    assert read(path)
    for depth in 33, 150_000:
        path.write_text(make_text(depth))
        with pytest.raises(FedXError, match="deep is nested too deeply"):
            read(path)


@pytest.mark.parametrize("read", [read_toml, read_json, read_all_lines])
def test_huge_files_and_pipes_are_not_opened(tmp_path, read):
    (tmp_path / "huge").touch()
    os.truncate(tmp_path / "huge", 2**36)
    os.mkfifo(tmp_path / "pipe")
    for name, message in {"huge": "huge is too large", "pipe": "pipe is not a regular"}.items():
        with pytest.raises(FedXError, match=message):
            read(tmp_path / name)


def test_long_lines_and_numbers_are_refused(tmp_path):
    path = tmp_path / "long"
    path.write_text("1\n")
    os.truncate(path, 2**30)
    with pytest.raises(FedXError, match=r"Line 2 of .*long is over"):
        read_all_lines(path, 2**30)
    path.write_text("seed = 0x" + "f" * 9000)
    with pytest.raises(FedXError, match="long has a key or number of over 1,000"):
        read_toml(path)
