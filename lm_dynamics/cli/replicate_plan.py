"""The settings of a replication, and the calls of train.py and analyze.py that they ask for."""

import re
import shlex
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from math import ceil
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from lm_dynamics.api.composing import Grammar
from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.overrides import read_overrides
from lm_dynamics.cli.runs import ANALYZE, TRAIN
from lm_dynamics.core.downloads import CATALOGUE
from lm_dynamics.core.errors import SettingError
from lm_dynamics.core.settings import Settings
from lm_dynamics.core.tables import read_table
from lm_dynamics.pipeline.settings import HELD_OUT
from lm_dynamics.study.designs import (
    GRID_SHARE,
    MORE_SEEDS,
    RATES,
    STUDIES,
    Study,
    StudyName,
)
from lm_dynamics.training.settings import Seed

PLAN = "plan.json"
"""By model: its study, its runs, and the validation perplexity at each rate of its grid."""


class ReplicateSettings(Settings):
    out: str = "runs/replicate"
    """The replication's folder. The same command goes on from where it stopped."""
    study: StudyName | None = None
    """`architectures` is the default, and `gpu` the same at the papers' sizes, with
    `corpus=wikitext103 z=5 jobs=1`. `full` trains only recurrent models, `quick` is a first look,
    and `recipes` compares the two recipes, at their best checkpoints alone. A study that `out`
    holds goes on, and `models` of your own get the analysis of `recipes`."""
    corpus: str = "wikitext2"
    """The training text, as `data.path` takes it."""
    treebank: str | None = "ewt"
    """As `probes.treebank` takes it."""
    text: str = "anna_karenina"
    """The text that models are mapped on. The corpus's held-out text is the second text, and the
    one on which units are ablated."""
    reading: str | None = None
    """Reading times, as `reading=` takes them. By default `provo` in `architectures` and `gpu`,
    unless the corpus is one of your own."""
    seeds: list[Seed] = Field([0, 1, 2], min_length=1)
    """A verdict needs three. Unless you give them, the matched models also get 3 and 4."""
    only: list[str] | None = None
    """Run only these of the study's models now, such as `[mamba,gru]`."""
    models: dict[str, str] | None = None
    """Your own in place of the study's, each as overrides of train.py:
    `models.small="model=word_gru model.hidden_size=64"`."""
    variants: dict[str, str] | None = None
    """Like `models`, but not analysed, and reported apart, beside the first model. By default the
    study's, unless you give `models`; `{}` gives none."""
    pretrained: dict[str, str] | None = None
    """Transformers or state-space models to analyse, each as `checkpoint=` takes it. Each
    seed draws other sentences. By default the study's, unless you give `models`; `{}` is none."""
    z: PositiveFloat = 3.0
    """The threshold of a strong projection, for every model. The paper's 5 needs wide layers."""
    train: str = ""
    """Further overrides for every training run: `train="trainer=gpu probes.shuffled=true"`."""
    analyze: str = ""
    """Further overrides for every analysis."""
    jobs: PositiveInt = 2
    """How many run side by side, sharing the CPU's threads."""

    @model_validator(mode="before")
    @classmethod
    def _at_the_papers_sizes(cls, values: dict[str, Any]) -> dict[str, Any]:
        is_large = values.get("study") == "gpu"
        return {"corpus": "wikitext103", "z": 5.0, "jobs": 1} | values if is_large else values

    @field_validator("models", "variants", "pretrained")
    @classmethod
    def _named_for_folders(cls, value: dict[str, str] | None) -> dict[str, str] | None:
        if not all(re.fullmatch(r"\w[\w-]*", name) for name in value or {}):
            raise ValueError("a name may hold only letters, digits, _ and -")
        return value


@dataclass(frozen=True)
class Call:
    """One call of train.py or analyze.py."""

    command: str
    folder: Path
    arguments: list[str]
    values: dict[str, Any]
    """What its presets and overrides set, apart from the paths within the replication's folder."""

    def placed(self, folder: Path, *overrides: str, **values: int) -> Self:
        kept = [each for each in self.arguments if each.partition("=")[0] not in values]
        named = [f"{name}={value}" for name, value in values.items()]
        arguments = [*kept, "resume=true", *overrides, *named, f"out={folder}"]
        return replace(self, folder=folder, arguments=arguments, values=self.values | values)


@dataclass(frozen=True)
class Replicate:
    """One model with one seed: its training, its analysis, or both in turn."""

    model: str
    name: str
    calls: list[Call]
    rate: float | None = None
    """The rate that it tries, if it is a short run of the grid."""

    @property
    def is_variant(self) -> bool:
        return self.calls[-1].command == TRAIN.name


def plan_grid(settings: ReplicateSettings, out: Path) -> list[Replicate]:
    """Short runs of each matched model at each rate, unless the user has set its rate."""
    study, jobs = _chosen_study(settings, out), []
    for model in study.matched:
        values = _training(settings, model, study.models[model]).values
        if values["optimizer"].get("learning_rate") or not values["trainer"].get("max_steps"):
            continue
        steps = ceil(GRID_SHARE * values["trainer"]["max_steps"])
        short = [f"trainer.max_steps={steps}", "probes.enabled=false", "probes.steps=[]"]
        for rate in RATES:
            fixed = [*short, f"seed={settings.seeds[0]}", f"optimizer.learning_rate={rate}"]
            call = _training(settings, model, study.models[model], *fixed)
            name = f"{model}-rate-{rate}"
            jobs.append(Replicate(model, name, [call.placed(out / "grid" / name)], rate))
    return jobs


def plan_jobs(
    settings: ReplicateSettings, out: Path, rates: Mapping[str, float] | None = None
) -> list[Replicate]:
    """Every setting of every job is checked here. A model's seeds follow each other."""
    study, jobs = _chosen_study(settings, out), []
    reading = [f"reading={study.reading}"] * bool(study.reading)
    defaults = [*_words(study.analysis), f"analysis.ablation_text={HELD_OUT}", *reading]
    analysis = _analysis(settings, defaults)
    for model, typed in (study.models | study.variants).items():
        rate = [f"optimizer.learning_rate={rates[model]}"] if rates and model in rates else []
        training = _training(settings, model, typed, *rate)
        for seed in _seeds(settings, study, model):
            run = out / "runs" / f"{model}-{seed}"
            calls = [training.placed(run, seed=seed)]
            if model in study.models:
                source = run if study.every_snapshot else run / "checkpoints" / "best.ckpt"
                calls.append(analysis.placed(Path(f"{run}-analysis"), f"checkpoint={source}"))
            jobs.append(Replicate(model, run.name, calls))
    defaults = [*_words(study.pretrained_analysis), "probes=none", f"data.path={settings.corpus}"]
    for model, checkpoint in study.pretrained.items():
        analysis = _analysis(settings, defaults, f"checkpoint={checkpoint}")
        for seed in _seeds(settings, study, model):
            call = analysis.placed(out / "runs" / f"{model}-{seed}-analysis", seed=seed)
            jobs.append(Replicate(model, f"{model}-{seed}", [call]))
    return jobs


def _seeds(settings: ReplicateSettings, study: Study, model: str) -> list[int]:
    has_more = model in study.matched and "seeds" not in settings.model_fields_set
    seeds = list(dict.fromkeys([*settings.seeds, *MORE_SEEDS * has_more]))
    return seeds[:1] if model in study.once else seeds


def study_name(settings: ReplicateSettings, out: Path) -> StudyName:
    if settings.study or settings.models is not None:
        return settings.study or "recipes"
    plan = read_table(out / PLAN) if (out / PLAN).is_file() else {}
    begun: list[StudyName] = [each["study"] for each in plan.values() if each["study"] in STUDIES]
    if begun or any(out.glob("runs/lstm_classic-*")):
        return begun[0] if begun else "recipes"
    return "full" if any(out.glob("runs/lstm-*")) else "architectures"


def _chosen_study(settings: ReplicateSettings, out: Path) -> Study:
    study, has_models = STUDIES[study_name(settings, out)], settings.models is not None
    if "reading" in settings.model_fields_set or settings.corpus not in CATALOGUE["corpus"]:
        study = replace(study, reading=settings.reading)
    study = replace(study, variants={}, pretrained={}, matched=(), once=()) if has_models else study
    groups = settings.model_dump(include={"models", "variants", "pretrained"}, exclude_none=True)
    study = replace(study, **groups)
    if twice := sorted(study.models.keys() & study.variants.keys()):
        raise SettingError(f"{twice[0]} is both a model and a variant.\nRename one.")
    if twice := sorted((study.models | study.variants).keys() & study.pretrained.keys()):
        raise SettingError(f"{twice[0]} is both trained here and pretrained.\nRename one.")
    if not (study.models or study.variants or study.pretrained):
        raise SettingError('the replication has no models.\nAdd one: models.NAME="OVERRIDES"')
    names = [*study.models, *study.variants, *study.pretrained]
    if unknown := [name for name in settings.only or () if name not in names]:
        raise SettingError(
            f"the study has no model {unknown[0]}.\nChoose from: {', '.join(names)}."
        )
    if (study.pretrained or study.matched) and not find_spec("transformers"):
        raise SettingError(
            "this study's transformers need the package transformers.\nInstall the extra, with "
            'pip install "lm-dynamics[hf]", or add study=full pretrained={}.'
        )
    return study


def _training(settings: ReplicateSettings, model: str, typed: str, *fixed: str) -> Call:
    """The model's own overrides and those for all models. Neither may choose another corpus."""
    treebank = f"probes.treebank={settings.treebank or 'null'}"
    call = _checked(TRAIN, [treebank, *_words(typed), *_words(settings.train), *fixed])
    named = call.values.setdefault("data", {}).setdefault("path", settings.corpus)
    if named != settings.corpus:
        raise SettingError(
            f"{model} is set to train on {named}, but the replication's corpus is "
            f"{settings.corpus}.\nAll its models read one: add corpus={named}, or change the model."
        )
    return replace(call, arguments=[*call.arguments, f"data.path={settings.corpus}"])


def _analysis(settings: ReplicateSettings, defaults: list[str], *fixed: str) -> Call:
    """The user's overrides replace the `defaults`, but not those that are `fixed`."""
    texts = [f"text={settings.text}", f"analysis.compare_text={HELD_OUT}"]
    asked = [*_words(settings.analyze), f"analysis.z={settings.z}"]
    return _checked(ANALYZE, [*defaults, *texts, *asked, *fixed])


def _checked(command: Command, overrides: list[str]) -> Call:
    """A call that has no folder yet. Of two overrides of one setting, the later counts."""
    overrides = list({each.partition("=")[0]: each for each in overrides}.values())
    return Call(command.name, Path(), overrides, deepcopy(_values(command, *overrides)))


@cache
def _grammar(command: Command) -> Grammar:
    return Grammar(command.name, command.settings)


@cache
def _values(command: Command, *overrides: str) -> dict[str, Any]:
    values = read_overrides(_grammar(command), overrides)
    command.settings(**values)
    return values


def _words(overrides: str) -> list[str]:
    try:
        return shlex.split(overrides)
    except ValueError as error:
        raise SettingError(f"{overrides} cannot be read: {error}.\nPair its quotes.") from error
