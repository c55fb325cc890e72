import json
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent
RELEASES = ["v1", "v2"]  # 69e7e4c and bb191f6


def frozen(release, name):
    return json.loads((HERE / release / f"{name}.json").read_text())


@pytest.fixture
def numbers(release):
    return frozen(release, "numbers")


@pytest.fixture
def surface(release):
    return frozen(release, "surface")


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """A copy of what the release stored, as the working folder: its commands name files in it."""
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / release))
