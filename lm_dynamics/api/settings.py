"""The settings of an analysis and of a training run, and those that a stored folder lends."""

import json
import shlex
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import yaml
from pydantic import NonNegativeInt, model_validator

from lm_dynamics.analyses import ANALYSES, AnalysisSettings, ProbeSettings
from lm_dynamics.checkpoints.settings import LoadSettings
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.outputs import CONFIG
from lm_dynamics.core.settings import Key, Settings, dotted, flattened, leaves, nested, overlaps
from lm_dynamics.pipeline.analysis import with_parts
from lm_dynamics.report.wandb_log import LoggerSettings
from lm_dynamics.text.settings import DataSettings
from lm_dynamics.training.settings import OpenSettings, TrainSettings, may_change, relocated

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


class AnalyzeCommandSettings(AnalyzeSettings):
    logger: LoggerSettings = LoggerSettings()


class TrainLoggerSettings(OpenSettings, LoggerSettings):
    """Any Lightning logger may stand beside these, as `logger.NAME._target_` and its arguments."""

    model_config = OpenSettings.model_config

    name: Literal["none", "wandb", "tensorboard", "csv"] = "none"  # type: ignore[assignment]
    """`wandb`, `tensorboard` or `csv` also logs there. The run's folder is written either way."""

    def accepts(self, name: str) -> bool:
        entry = self.arguments[name]
        return super().accepts(name) or (isinstance(entry, dict) and "_target_" in entry)

    @property
    def targets(self) -> list[dict[str, Any]]:
        return [self.arguments] if "_target_" in self.arguments else [*self.arguments.values()]


class TrainCommandSettings(TrainSettings):
    logger: TrainLoggerSettings = TrainLoggerSettings()

    @model_validator(mode="after")
    def _can_be_stored(self) -> Self:
        for key, value in flattened(self.model_dump()).items():
            try:
                json.dumps(value)
            except TypeError:
                raise ValueError(
                    f"{key} holds an object, which config.yaml cannot store.\n"
                    'Name its class: {"_target_": "module.Class", "argument": value}.'
                ) from None
        return self


def stored_settings(folder: Path) -> dict[str, Any]:
    """A folder's config.yaml, with its paths as seen from here. Empty if there is none."""
    from lm_dynamics.core.tables import read_about, read_stored  # here, since it loads pandas

    config, began_in = read_stored(folder, CONFIG), read_about(folder).working_folder
    values = leaves(config if isinstance(config, dict) else {}, empty=True)
    return nested({key: relocated(dotted(key), v, began_in) for key, v in values})


def resumed_settings(values: dict[str, Any]) -> dict[str, Any]:
    """The stored settings of the run that `values` resume. Empty if they resume none."""
    asked = TrainSettings(**{key: values[key] for key in ("out", "resume") if key in values})
    folder = Path(asked.out or "").expanduser()
    if not asked.resume or "trainer" not in (stored := stored_settings(folder)):
        return {}
    if not (folder / "checkpoints" / "last.ckpt").exists():
        # Nothing is trained yet, so another run may take the folder, and then inherits nothing.
        was = flattened(stored)
        changed = {key for key, v in flattened(values, empty=False).items() if was.get(key) != v}
        if "data.path" in changed or not all(map(may_change, changed)):
            return {}
    return stored


def inherited(
    stored: dict[str, Any], values: dict[str, Any], decided: Collection[str] = ()
) -> dict[Key, Any]:
    """The stored values that neither `values` nor the `decided` names replace.

    A run folder may come from anyone, so it never chooses code to run.
    """
    taken = {key for key, _ in leaves(values)} | {tuple(name.split(".")) for name in decided}
    if ("trainer", "max_epochs") in taken:  # the stored number of steps would win over it
        taken.add(("trainer", "max_steps"))
    kept = {key: value for key, value in leaves(stored) if not overlaps(key, taken)}
    if code := {key: v for key, v in kept.items() if "_target_" in key or _names_code(v)}:
        what = "probes" if all(key[0] == "probes" for key in code) else "classes"
        overrides = shlex.join(f"{'.'.join(key)}={_typed(value)}" for key, value in code.items())
        raise SettingError(
            f"the run in {stored.get('out')} has {what} of its own, which are code and are run "
            f"only if you name them.\nIf you trust them, add {overrides}"
        )
    return kept


def _names_code(value: Any) -> bool:
    return '"_target_":' in json.dumps(value, default=str)  # at any depth


def _typed(value: Any) -> str:
    """As Hydra's grammar has it, which is JSON without quotes around the keys."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_typed(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_typed, value)) + "]"
    return json.dumps(value, ensure_ascii=False)
