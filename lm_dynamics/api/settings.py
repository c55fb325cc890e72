"""The settings of an analysis, and its presets in conf/."""

from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import NonNegativeInt

from lm_dynamics.analysis.settings import AnalysisSettings
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.errors import SettingError
from lm_dynamics.probes.settings import ProbeSettings
from lm_dynamics.settings import Settings
from lm_dynamics.text.settings import DataSettings

_PACKAGE = Path(__file__).parent.parent
# A wheel carries it inside the package; a checkout has it beside.
CONF = _PACKAGE / "conf" if (_PACKAGE / "conf").is_dir() else _PACKAGE.parent / "conf"


def analysis_preset(name: str) -> dict[str, Any]:
    """What `analysis=NAME` sets."""
    files = {path.stem: path for path in sorted((CONF / "analysis").glob("*.yaml"))}
    if name not in files:
        raise SettingError(f"there is no preset {name!r}.\nChoose from: {', '.join(files)}.")
    return yaml.safe_load(files[name].read_bytes()) or {}


class AnalyzeSettings(Settings):
    """A whole analysis, as config.yaml holds it."""

    checkpoint: str | None = None
    """A checkpoint, a run folder, a folder or glob of snapshots, a Hugging Face folder,
    `hf:ORG/NAME[@REVISION]`, or the name `gulordava`."""
    vocab: str | None = None
    """The vocabulary of a checkpoint that holds none: a file, a tokenizer, or the corpus folder to
    rebuild it from."""
    text: str | None = None
    """The text to map the model on, as `data.path` takes it, or the name `anna_karenina`. By
    default, the run's held-out text."""
    pairs: str | None = None
    """Minimal pairs: a file, a folder of them, or the name `blimp`. By default, English agreement
    pairs made from the model's vocabulary."""
    compare: str | None = None
    """A second checkpoint, whose layers are compared with this one's on the text."""
    compare_vocab: str | None = None
    """The second checkpoint's vocabulary, if it holds none."""
    out: str | None = None
    """The folder for the results. By default, a new one under runs/."""
    resume: bool = False
    """Finish the interrupted analysis in `out`, with its own settings. If there is none, start."""
    seed: NonNegativeInt | None = None
    """Decides the trials, passages and resamples. By default `data.seed`, or that of the run."""
    accelerator: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes CUDA if it is present."""
    analysis: AnalysisSettings = AnalysisSettings()
    load: LoadSettings = LoadSettings()
    data: DataSettings = DataSettings()
    probes: ProbeSettings = ProbeSettings()
