import json
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parent / "v1"


@pytest.fixture(scope="session")
def numbers():
    return json.loads((STORED / "numbers.json").read_text())


@pytest.fixture(scope="session")
def surface():
    return json.loads((STORED / "surface.json").read_text())


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy of what the release stored, as the working folder: its commands name files in it."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))
