"""Every name, argument, override and command of each release is still there.

Its surface.json lists them. test_stored.py checks the output columns that it lists.
"""

import tomllib
from pathlib import Path

import pytest
import yaml

from tests.release.conftest import RELEASES
from tests.release.freeze import flattened, library_surface

pytestmark = pytest.mark.parametrize("release", RELEASES)

ROOT = Path(__file__).parents[2]
CHANGED = {"analysis.state", "analysis.require_map"}  # CHANGELOG.md gives the upgrade steps


def test_every_released_name_takes_its_released_arguments(surface):
    now = library_surface()
    # Which of Lightning's hooks a callback uses is its own affair.
    released = {name: each for name, each in surface["library"].items() if ".on_" not in name}
    released["ProbeSet"] = None  # a probe is handed one, and the manual shows no way to make it
    assert set(released) <= set(now)
    for name, arguments in released.items():
        if arguments is not None:
            positional = [each for each in arguments if each.startswith("POSITIONAL")]
            assert now[name][: len(positional)] == positional, name
            assert set(arguments) <= set(now[name]), name
            required = [each for each in now[name] if "=" not in each and "*" not in each]
            assert set(required) <= set(arguments), name


@pytest.mark.parametrize("name", ["train", "analyze", "replicate"])
def test_every_released_override_keeps_its_default(surface, command, name):
    status, printed, _ = command(name, "--cfg")
    now = dict(flattened(yaml.safe_load(printed)))
    assert status == 0
    released = {k: v for k, v in surface["overrides"][name].items() if k not in CHANGED}
    assert {key: now[key] for key in released} == released


def test_every_released_preset_and_script_is_there(surface):
    presets = {f"{path.parent.name}={path.stem}" for path in ROOT.glob("conf/*/*.yaml")}
    scripts = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
    assert set(surface["presets"]) <= presets
    assert set(surface["scripts"]) <= set(scripts)
