"""The replication command: train and analyse several models and seeds, and judge the claims."""

import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any, Literal, Self

import joblib
import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from lm_dynamics.api.composing import Grammar
from lm_dynamics.api.results import Results
from lm_dynamics.cli.jobs import Command
from lm_dynamics.cli.overrides import read_overrides
from lm_dynamics.cli.runs import ANALYZE, TRAIN
from lm_dynamics.core.downloads import resolve
from lm_dynamics.core.errors import LMDynamicsError, SettingError
from lm_dynamics.core.folders import FolderLock
from lm_dynamics.core.settings import Settings, flattened
from lm_dynamics.core.tables import plain, read_table, write_table
from lm_dynamics.core.upgrade import upgrade_call
from lm_dynamics.pipeline.settings import HELD_OUT
from lm_dynamics.study.page import write_comparison
from lm_dynamics.study.verdicts import run_statistics
from lm_dynamics.training.settings import Seed

log = logging.getLogger(__name__)

StudyName = Literal["full", "quick", "recipes"]


@dataclass(frozen=True)
class Study:
    models: dict[str, str]
    """By name, overrides of train.py."""
    analysis: str
    """Overrides of analyze.py."""
    every_snapshot: bool = True
    """Whether the whole run is analysed, or only its best checkpoint."""
    variants: dict[str, str] = field(default_factory=dict)
    pretrained: dict[str, str] = field(default_factory=dict)


_FAST = "optimizer=fast trainer.max_steps=2000 trainer.validate_every=2000"
STUDIES: dict[StudyName, Study] = {
    "full": Study(
        {
            "lstm": "experiment=study_full_word",
            "gru": "experiment=study_full_word model=word_gru",
            "lstm_fast": "experiment=study_full_word optimizer=fast trainer.validate_every=1500",
            "char_lstm": "experiment=study_full_char",
        },
        "analysis=study_series",
        pretrained={
            "pythia-14m": "hf:EleutherAI/pythia-14m",
            "pythia-70m": "hf:EleutherAI/pythia-70m",
            "distilgpt2": "hf:distilbert/distilgpt2",
        },
    ),
    "quick": Study(
        {"lstm": "experiment=study_quick"},
        "analysis=study_series analysis.trials=50 analysis.passages=40 "
        "analysis.context_passages=48",
    ),
    "recipes": Study(
        {
            "lstm_classic": "experiment=study_word",
            "lstm_fast": f"experiment=study_word {_FAST}",
            "gru_fast": f"experiment=study_word model=word_gru {_FAST}",
            "char_lstm_fast": "experiment=study_char",
        },
        "analysis=study",
        every_snapshot=False,
        # The classic recipe, with each of the fast one's three main parts.
        variants={
            "classic_adamw": "experiment=study_recipe optimizer.algorithm=adamw",
            "classic_unigram": "experiment=study_recipe optimizer.decoder_bias=unigram",
            "classic_sampled": "experiment=study_recipe optimizer.loss=sampled",
        },
    ),
}


class ReplicateSettings(Settings):
    out: str = "runs/replicate"
    """The replication's folder. The same command goes on from where it stopped."""
    study: StudyName | None = None
    """`full` is that of docs/claims.md, `quick` a first look in ten minutes, and `recipes` compares
    the two recipes on small models, at their best checkpoints alone. By default `full`; but
    `recipes` if `out` holds that study, and its analysis for `models` of your own."""
    corpus: str = "wikitext2"
    """The training text, as `data.path` takes it."""
    treebank: str | None = "ewt"
    """As `probes.treebank` takes it."""
    text: str = "anna_karenina"
    """The text that models are mapped on. The corpus's held-out text is the second text, and the
    one on which units are ablated."""
    seeds: list[Seed] = Field([0, 1, 2], min_length=1)
    """A verdict needs three."""
    models: dict[str, str] | None = None
    """Your own in place of the study's, each as overrides of train.py:
    `models.small="model=word_gru model.hidden_size=64"`."""
    variants: dict[str, str] | None = None
    """Like `models`, but not analysed, and reported apart, beside the first model. By default the
    study's, unless you give `models`; `{}` gives none."""
    pretrained: dict[str, str] | None = None
    """Transformers or state-space models to map for C1 to C5, each as `checkpoint=` takes it. Each
    seed draws other sentences. By default the study's, unless you give `models`; `{}` is none."""
    z: PositiveFloat = 3.0
    """The threshold of a strong projection, for every model. The paper's 5 needs wide layers."""
    train: str = ""
    """Further overrides for every training run: `train="trainer=gpu probes.shuffled=true"`."""
    analyze: str = ""
    """Further overrides for every analysis."""
    jobs: PositiveInt = 2
    """How many run side by side, sharing the CPU's threads."""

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

    def placed(self, folder: Path, *overrides: str) -> Self:
        arguments = [*self.arguments, "resume=true", *overrides, f"out={folder}"]
        return replace(self, folder=folder, arguments=arguments)


@dataclass(frozen=True)
class Replicate:
    """One model with one seed: its training, its analysis, or both in turn."""

    model: str
    name: str
    calls: list[Call]

    @property
    def is_variant(self) -> bool:
        return self.calls[-1].command == TRAIN.name


def plan_jobs(settings: ReplicateSettings, out: Path) -> list[Replicate]:
    """Every setting of every job is checked here, before the first one starts."""
    study, seeds = _chosen_study(settings, out), dict.fromkeys(settings.seeds)
    trained = study.models | study.variants
    training = {name: _training(settings, name, typed) for name, typed in trained.items()}
    analysis = _analysis(settings, [*_words(study.analysis), f"analysis.ablation_text={HELD_OUT}"])
    jobs = []
    for model, seed in product(trained, seeds):
        run = out / "runs" / f"{model}-{seed}"
        call = replace(training[model], values=training[model].values | {"seed": seed})
        calls = [call.placed(run, f"seed={seed}")]
        if model in study.models:
            source = run if study.every_snapshot else run / "checkpoints" / "best.ckpt"
            calls.append(analysis.placed(Path(f"{run}-analysis"), f"checkpoint={source}"))
        jobs.append(Replicate(model, run.name, calls))
    defaults = ["analysis=study_pretrained", "probes=none", f"data.path={settings.corpus}"]
    for (model, checkpoint), seed in product(study.pretrained.items(), seeds):
        name = f"{model}-{seed}"
        call = _analysis(settings, defaults, f"checkpoint={checkpoint}", f"seed={seed}")
        jobs.append(Replicate(model, name, [call.placed(out / "runs" / f"{name}-analysis")]))
    return jobs


def _chosen_study(settings: ReplicateSettings, out: Path) -> Study:
    has_models, begun = settings.models is not None, any(out.glob("runs/lstm_classic-*"))
    study = STUDIES[settings.study or ("recipes" if has_models or begun else "full")]
    study = replace(study, variants={}, pretrained={}) if has_models else study
    groups = settings.model_dump(include={"models", "variants", "pretrained"}, exclude_none=True)
    study = replace(study, **groups)
    if twice := sorted(study.models.keys() & study.variants.keys()):
        raise SettingError(f"{twice[0]} is both a model and a variant.\nRename one.")
    if twice := sorted((study.models | study.variants).keys() & study.pretrained.keys()):
        raise SettingError(f"{twice[0]} is both trained here and pretrained.\nRename one.")
    if not (study.models or study.variants or study.pretrained):
        raise SettingError('the replication has no models.\nAdd one: models.NAME="OVERRIDES"')
    if study.pretrained and not find_spec("transformers"):
        raise SettingError(
            "the pretrained models need the package transformers.\n"
            'Install the extra, with pip install "lm-dynamics[hf]", or add pretrained={}.'
        )
    return study


def _training(settings: ReplicateSettings, model: str, typed: str) -> Call:
    """The model's own overrides and those for all models. Neither may choose another corpus."""
    treebank = f"probes.treebank={settings.treebank or 'null'}"
    call = _checked(TRAIN, [treebank, *_words(typed), *_words(settings.train)])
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
    values = read_overrides(Grammar(command.name, command.settings), overrides)
    command.settings(**values)
    return Call(command.name, Path(), overrides, values)


def _words(overrides: str) -> list[str]:
    try:
        return shlex.split(overrides)
    except ValueError as error:
        raise SettingError(f"{overrides} cannot be read: {error}.\nPair its quotes.") from error


_LEDGER = "study.json"
_LOG_LINES = 4


class Replication:
    """Runs the jobs. study.json records the settings of each finished call, by its folder."""

    def __init__(self, out: Path, jobs: list[Replicate], side_by_side: int) -> None:
        self.out, self.jobs, self.side_by_side = out, jobs, side_by_side
        self.done = read_table(out / _LEDGER) if (out / _LEDGER).exists() else {}
        for call in (call for job in jobs for call in job.calls):
            self._refuse_if_changed(call)
        write_table(out / _LEDGER, self.done)
        self._lock, self._stopped = threading.Lock(), False
        self._processes: list[subprocess.Popen[bytes]] = []

    def _refuse_if_changed(self, call: Call) -> None:
        if not call.folder.exists():
            return
        now = flattened(call.values)
        was = upgrade_call(flattened(self.done.get(call.folder.name, call.values)), now)
        if keys := sorted(key for key in now | was if now.get(key) != was.get(key)):
            raise SettingError(
                f"{call.folder} was made with {keys[0]}={was.get(keys[0])}, and this replication "
                f"has {now.get(keys[0])}.\nRepeat the first command, or choose another out=."
            )

    def run(self) -> list[str]:
        """Return the failures. Nothing starts after one, since the next would likely fail too."""
        with ThreadPoolExecutor(self.side_by_side) as pool:
            try:
                ends = as_completed([pool.submit(self._run_job, job) for job in self.jobs])
                return [failure for end in ends if (failure := end.result())]
            finally:
                with self._lock:
                    self._stopped = True
                    for process in self._processes:
                        process.terminate()  # a training run saves first

    def _run_job(self, job: Replicate) -> str | None:
        while call := self._next_call(job):
            with self._lock:
                if self._stopped:
                    return None
                self._processes.append(process := self._start(job, call))
            status = process.wait()
            with self._lock:
                if status:
                    self._stopped = True
                    return self._failure(call, status)
                self.done[call.folder.name] = call.values
                write_table(self.out / _LEDGER, self.done)
        with self._lock:
            if not self._statistics(job).exists():
                self._finish(job)
        return None

    def _next_call(self, job: Replicate) -> Call | None:
        left = (s for s in job.calls if s.folder.name not in self.done or not s.folder.exists())
        return next(left, None)

    def _start(self, job: Replicate, call: Call) -> subprocess.Popen[bytes]:
        for outdated in job.calls[job.calls.index(call) :]:
            self.done.pop(outdated.folder.name, None)
        write_table(self.out / _LEDGER, self.done)
        self._statistics(job).unlink(missing_ok=True)
        log.info("%s: %s", call.folder.name, "training" if call.command == "train" else "mapping")
        # An analysis goes on only if it is of the same weights, and began with the same settings.
        self._log(call).parent.mkdir(exist_ok=True)
        begun = self._log(call).with_suffix(".json")
        is_same = begun.is_file() and read_table(begun) == plain(call.values)
        for outdated in job.calls[job.calls.index(call) + is_same :]:
            if outdated.command == "analyze" and outdated.folder.exists():
                shutil.rmtree(outdated.folder)
        write_table(begun, call.values)
        # An installed command is not a Python script on Windows, so its function is called.
        script = f"import sys; sys.path[:] = {sys.path!r}; import lm_dynamics.cli.main as main"
        threads = {"OMP_NUM_THREADS": str(max(1, joblib.cpu_count() // self.side_by_side))}
        with self._log(call).open("ab") as file:
            return subprocess.Popen(
                [sys.executable, "-c", f"{script}; main.{call.command}()", *call.arguments],
                stdout=file,
                stderr=file,
                env=threads | os.environ,
            )

    def _log(self, call: Call) -> Path:
        return self.out / "logs" / f"{call.folder.name}.log"

    def _statistics(self, job: Replicate) -> Path:
        return self.out / "statistics" / f"{job.name}.csv"

    def _failure(self, call: Call, status: int) -> str:
        last = self._log(call).read_text("utf-8", "replace").splitlines()[-_LOG_LINES:]
        ending = "".join(f"\n  {line}" for line in last)
        return (
            f"{call.folder.name} ended with status {status}. {self._log(call)} ends:{ending}\n"
            "Once that is cured, the same command goes on from here. To train it with other "
            "settings, delete its folder first."
        )

    def _finish(self, job: Replicate) -> None:
        tables = [run_statistics(Results.read(call.folder)) for call in job.calls]
        # The analysis of a series repeats the run's probes.
        write_table(self._statistics(job), pd.concat(tables).drop_duplicates("part"))
        finished = sum(self._statistics(each).exists() for each in self.jobs)
        log.info("%s is done (%d of %d)", job.name, finished, len(self.jobs))

    def report(self) -> None:
        """Write the reports of the jobs that have finished."""
        finished = [job for job in self.jobs if not self._next_call(job)]
        models = {s.folder: job.model for job in finished if not job.is_variant for s in job.calls}
        if models:
            print(f"Claims: {write_comparison(list(models), self.out / 'report', models)}")
        if any(job.is_variant for job in finished):
            shown = [job for job in finished if job.is_variant or job.model == finished[0].model]
            runs = {job.calls[0].folder: job.model for job in shown}
            print(f"Variants: {write_comparison(list(runs), self.out / 'variants', runs)}")


def _replicate(settings: ReplicateSettings, _command: str) -> None:
    out = Path(settings.out).expanduser()
    jobs = plan_jobs(settings, out)
    # The text is first read after a model has trained, so its path is checked at the start.
    if not (all(job.is_variant for job in jobs) or resolve(settings.text, "text").exists()):
        raise SettingError(
            f"text={settings.text} does not exist.\nName a file or a folder of text."
        )
    with closing(FolderLock(out, reuse=(out / _LEDGER).exists())):
        replication = Replication(out, jobs, settings.jobs)
        failures = replication.run()
        replication.report()
    if failures:
        raise LMDynamicsError(failures[0])


REPLICATE = Command("replicate", ReplicateSettings, _replicate)
