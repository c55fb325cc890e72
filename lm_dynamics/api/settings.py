"""The settings of an analysis, and its presets in conf/."""

from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import yaml
from pydantic import NonNegativeInt

from lm_dynamics.analyses import ANALYSES, AnalysisSettings, ProbeSettings
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.settings import Settings
from lm_dynamics.pipeline.analysis import with_parts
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


class _Inputs(Settings):
    checkpoint: str | None = None
    """A checkpoint, a run folder, a folder or glob of snapshots, a Hugging Face folder,
    `hf:ORG/NAME[@REVISION]`, or the name `gulordava`."""
    vocab: str | None = None
    """The vocabulary of a checkpoint that holds none: a file, a tokenizer, or the corpus folder to
    rebuild it from."""
    text: str | None = None
    """The text to map the model on, as `data.path` takes it, or the name `anna_karenina`. By
    default, the run's held-out text."""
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


if TYPE_CHECKING:
    _AllInputs = _Inputs
else:
    _AllInputs = with_parts(_Inputs, ANALYSES)


class AnalyzeSettings(_AllInputs):
    """A whole analysis, as config.yaml holds it."""

    analysis: AnalysisSettings = AnalysisSettings()
    load: LoadSettings = LoadSettings()
    data: DataSettings = DataSettings()
    probes: ProbeSettings = ProbeSettings()
