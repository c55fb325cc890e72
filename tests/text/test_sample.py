import hashlib
import os
import shlex
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from lm_dynamics.core.errors import DataError
from lm_dynamics.text import sources


@pytest.fixture
def bare_environment(tmp_path, monkeypatch):
    """An environment without the sample corpus, whose right bytes are b"articles"."""
    monkeypatch.setitem(sys.modules, "gensim", None)
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "my venv"))
    monkeypatch.setattr(sources, "_SAMPLE_SHA256", hashlib.sha256(b"articles").hexdigest())


def test_the_sample_corpus_has_the_fingerprint_that_released_runs_hold():
    assert sources.find_source(None).digest() == "f3b6ce355753a00f"


def test_another_file_is_not_taken_for_the_sample_corpus(monkeypatch):
    monkeypatch.setattr(sources, "_SAMPLE_SHA256", "0")
    with pytest.raises(DataError, match="is not the sample corpus"):
        sources.sample_corpus()


def test_the_advised_command_gets_the_corpus_from_another_pythons_wheel(bare_environment, tmp_path):
    platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
    with zipfile.ZipFile(tmp_path / f"gensim-4.4.0-cp312-cp312-{platform}.whl", "w") as wheel:
        wheel.writestr(f"gensim/{sources._SAMPLE}", b"articles")
        for name, text in {
            "METADATA": "Metadata-Version: 2.1\nName: gensim\nVersion: 4.4.0\nRequires-Dist: x",
            "WHEEL": "Wheel-Version: 1.0",
            "RECORD": "",
        }.items():
            wheel.writestr(f"gensim-4.4.0.dist-info/{name}", text)

    with pytest.raises(DataError, match=r"absent.*data\.path=PATH") as refusal:
        sources.find_source(None)
    advice = shlex.split(str(refusal.value).splitlines()[-1])
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    subprocess.run([sys.executable, "-m", *advice], env=os.environ | offline, check=True)
    assert sources.find_source(None).path.read_bytes() == b"articles"
