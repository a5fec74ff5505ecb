"""The Python version that the project's files require."""

import sys
import tomllib
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

ROOT = Path(__file__).parents[1]


def test_every_file_requires_the_version_in_python_version():
    version = (ROOT / ".python-version").read_text().strip()
    major, minor = map(int, version.split("."))
    for path in ROOT / "pyproject.toml", *ROOT.glob("examples/*/pyproject.toml"):
        project = tomllib.loads(path.read_text())["project"]
        assert project["requires-python"] == f">={version},<{major}.{minor + 1}", path
    assert f"BASE=python:{version}-" in (ROOT / "docker/Dockerfile").read_text()


def test_building_on_an_older_python_names_the_interpreter(tmp_path, monkeypatch):
    builder = WheelBuilder(str(ROOT))
    (hook,) = builder.get_build_hooks(str(tmp_path)).values()
    hook.initialize("standard", {})
    older_version = (sys.version_info.major, sys.version_info.minor - 1, 9)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", older_version)
        with pytest.raises(SystemExit, match="requires a different Python"):
            hook.initialize("standard", {})
