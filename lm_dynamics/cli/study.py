"""What a study of the papers' claims consists of: a job for each model and seed."""

import re
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, field_validator

from lm_dynamics.analysis.settings import HELD_OUT
from lm_dynamics.cli.analyze import ANALYZE
from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.overrides import Grammar, read_overrides
from lm_dynamics.cli.train import TRAIN
from lm_dynamics.errors import SettingError
from lm_dynamics.settings import Settings

_FAST = "optimizer=fast trainer.max_steps=2000 trainer.validate_every=2000"
MODELS = {
    "lstm_classic": "experiment=study_word",
    "lstm_fast": f"experiment=study_word {_FAST}",
    "gru_fast": f"experiment=study_word model=word_gru {_FAST}",
    "char_lstm_fast": "experiment=study_char",
}
# The classic recipe, with each of the fast one's three main parts.
VARIANTS = {
    "classic_adamw": "experiment=study_recipe optimizer.algorithm=adamw",
    "classic_unigram": "experiment=study_recipe optimizer.decoder_bias=unigram",
    "classic_sampled": "experiment=study_recipe optimizer.loss=sampled",
}


class StudySettings(Settings):
    out: str = "runs/replicate"
    """The study's folder. The same command goes on from where it stopped."""
    corpus: str = "wikitext2"
    """The training text, as `data.path` takes it."""
    treebank: str | None = "ewt"
    """As `probes.treebank` takes it."""
    text: str = "anna_karenina"
    """The text that models are mapped on. The corpus's held-out text is the second text, and the
    one on which units are ablated."""
    seeds: list[NonNegativeInt] = Field([0, 1, 2], min_length=1)
    """A verdict needs three."""
    models: dict[str, str] | None = None
    """Your own in place of the study's four, each as overrides of train.py:
    `models.small="model=word_gru model.hidden_size=64"`."""
    variants: dict[str, str] | None = None
    """Like `models`, but not analysed, and reported apart, beside the first model. By default the
    classic recipe with each part of the fast one, unless you give `models`; `{}` gives none."""
    z: PositiveFloat = 3.0
    """The threshold of a strong projection, for every model. The paper's 5 needs wide layers."""
    train: str = ""
    """Further overrides for every training run: `train="trainer=gpu probes.shuffled=true"`."""
    analyze: str = ""
    """Further overrides for every analysis."""
    jobs: PositiveInt = 2
    """How many run side by side, sharing the CPU's threads."""

    @field_validator("models", "variants")
    @classmethod
    def _named_for_folders(cls, value: dict[str, str] | None) -> dict[str, str] | None:
        if not all(re.fullmatch(r"\w[\w-]*", name) for name in value or {}):
            raise ValueError("a name may hold only letters, digits, _ and -")
        return value


@dataclass(frozen=True)
class Stage:
    """One call of train.py or analyze.py."""

    command: str
    folder: Path
    arguments: list[str]
    values: dict[str, Any]
    """What its presets and overrides set, but for where the study lies."""


@dataclass(frozen=True)
class Job:
    model: str
    name: str
    stages: list[Stage]

    @property
    def is_variant(self) -> bool:
        return len(self.stages) == 1


def plan_jobs(settings: StudySettings, out: Path) -> list[Job]:
    """Every setting of every job is checked here, before the first one starts."""
    own = settings.models is not None
    models = MODELS if settings.models is None else settings.models
    variants = ({} if own else VARIANTS) if settings.variants is None else settings.variants
    if twice := sorted(models.keys() & variants.keys()):
        raise SettingError(f"{twice[0]} is both a model and a variant.\nRename one.")
    if not (models or variants):
        raise SettingError('the study has no models.\nAdd one: models.NAME="OVERRIDES"')
    overrides = {name: _overrides(settings, name, o) for name, o in (models | variants).items()}
    return [
        _job(settings, out, model, overrides[model], seed, analysed=group is models)
        for group in (models, variants)
        for seed in dict.fromkeys(settings.seeds)
        for model in group
    ]


def _overrides(settings: StudySettings, model: str, typed: str) -> list[str]:
    """A model's own, and the study's for all. Neither may choose another corpus."""
    own = [*_words(typed), *_words(settings.train)]
    named = _stage(TRAIN, Path(), own, []).values.get("data", {}).get("path", settings.corpus)
    if named != settings.corpus:
        raise SettingError(
            f"{model} is set to train on {named}, but the study's corpus is {settings.corpus}.\n"
            f"All its models read one: add corpus={named}, or change the model."
        )
    return own


def _job(
    settings: StudySettings, out: Path, model: str, own: list[str], seed: int, analysed: bool
) -> Job:
    name = f"{model}-{seed}"
    run = out / "runs" / name
    treebank = f"probes.treebank={settings.treebank or 'null'}"
    training = [f"data.path={settings.corpus}", treebank, *own, f"seed={seed}"]
    stages = [_stage(TRAIN, run, training, ["resume=true"])]
    if analysed:
        analysis = [
            "analysis=study",
            f"text={settings.text}",
            f"analysis.compare_text={HELD_OUT}",
            f"analysis.ablation_text={HELD_OUT}",
            *_words(settings.analyze),
            f"analysis.z={settings.z}",
        ]
        best = f"checkpoint={run / 'checkpoints' / 'best.ckpt'}"
        stages.append(_stage(ANALYZE, run.with_name(f"{name}-analysis"), analysis, [best]))
    return Job(model, name, stages)


def _stage(command: Command, folder: Path, overrides: list[str], placing: list[str]) -> Stage:
    """Of two overrides of one setting, the later counts."""
    overrides = list({each.partition("=")[0]: each for each in overrides}.values())
    values = read_overrides(Grammar(command.name, command.settings), overrides)
    command.settings(**values)
    return Stage(command.name, folder, [*overrides, *placing, f"out={folder}"], values)


def _words(overrides: str) -> list[str]:
    try:
        return shlex.split(overrides)
    except ValueError as error:
        raise SettingError(f"{overrides} cannot be read: {error}.\nPair its quotes.") from error
