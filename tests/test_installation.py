import re
import subprocess
import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(("python", "has_wheel"), [("3.11", True), ("3.13", True), ("3.14", False)])
def test_gensim_is_required_only_where_it_has_a_wheel(python, has_wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (gensim,) = map(Requirement, project["optional-dependencies"]["sample"])
    assert (not gensim.marker or gensim.marker.evaluate({"python_version": python})) == has_wheel


def test_requests_accepts_the_installed_chardet():
    """If it does not, every import of requests warns. `make test-oldest` checks the floors."""
    subprocess.run([sys.executable, "-W", "error", "-c", "import requests"], check=True)


@pytest.mark.parametrize(
    ("library", "private", "module"),
    [
        ("hydra-core", "hydra._internal", "hydra_internals"),
        ("pytorch-lightning", "fit_loop", "lightning_internals"),
        ("transformers", "_scan_forward", "heads"),
    ],
)
def test_private_names_are_used_in_one_module_and_of_one_minor_version(library, private, module):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = map(Requirement, project["dependencies"] + project["optional-dependencies"]["hf"])
    (allowed,) = (r.specifier for r in required if r.name == library)
    major, minor = Version(version(library)).release[:2]
    assert version(library) in allowed and f"{major}.{minor + 1}" not in allowed
    (user,) = (p for p in (ROOT / "lm_dynamics").rglob("*.py") if private in p.read_text("utf-8"))
    assert user.stem == module


def test_the_docker_base_is_an_argument_whose_documented_values_have_the_pinned_pytorch():
    dockerfile = (ROOT / "docker" / "Dockerfile").read_text()
    (default,) = re.findall(r"^ARG BASE_IMAGE=(\S+)\nFROM \$\{BASE_IMAGE\}$", dockerfile, re.M)
    documented = re.findall(r"pytorch/pytorch:[\w.-]+", (ROOT / "docs" / "docker.md").read_text())
    (pinned,) = re.findall(r"^torch==(\S+)", (ROOT / "constraints.txt").read_text(), re.M)
    assert default in documented
    assert all(image.startswith(f"pytorch/pytorch:{pinned}-") for image in documented)


def test_the_docker_image_installs_every_extra_that_users_need():
    dockerfile = (ROOT / "docker" / "Dockerfile").read_text().replace("\\\n", "")
    (program,) = re.findall(r'python -c "(.*?)" > requirements.txt', dockerfile)
    listed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    del extras["dev"], extras["sample"]  # the sample's wheel is unpacked in a step of its own
    assert set(listed.splitlines()) == set(project["dependencies"]).union(*extras.values())
    assert "-r requirements.txt" in dockerfile and "transformers" in listed
    pinned = (ROOT / "constraints.txt").read_text().lower()
    assert all(f"\n{Requirement(line).name.lower()}==" in pinned for line in listed.splitlines())
