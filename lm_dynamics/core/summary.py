"""How a part of summary.json is declared, and the parts that belong to no one analysis."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from time import perf_counter
from typing import Any, ClassVar, Literal, Self
from uuid import uuid4

from pydantic import BaseModel, ConfigDict, ValidationError

from lm_dynamics.core.errors import DataError

FORMAT_VERSION = 2
_PACKAGES = (
    "lm-dynamics",
    "torch",
    "pytorch-lightning",
    "numpy",
    "scipy",
    "pandas",
    "scikit-learn",
    "transformers",
)


class Record(BaseModel):
    """A declared part of summary.json. Each field's docstring says what it means."""

    model_config = ConfigDict(use_attribute_docstrings=True)
    key: ClassVar[str] = ""
    """Where it lies. Without one its fields lie at the top, where the first shows its presence."""

    def entries(self) -> dict[str, Any]:
        return {self.key: self.model_dump()} if self.key else self.model_dump()

    @classmethod
    def within(cls, summary: dict[str, Any]) -> Self | None:
        is_present = summary.get(cls.key or next(iter(cls.model_fields))) is not None
        return cls.of(summary) if is_present else None

    @classmethod
    def of(cls, summary: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(summary[cls.key] if cls.key else summary)
        except ValidationError as error:
            problem = error.errors()[0]
            entry = ".".join(map(str, filter(None, [cls.key, *problem["loc"]])))
            raise DataError(
                f"`{entry}` in summary.json cannot be used: {problem['msg']}.\n"
                "Restore the file, or repeat the command that wrote it."
            ) from None


class _Gradual(Record):
    """Its entries are written as they become known, so only those that were set are stored."""

    def entries(self) -> dict[str, Any]:
        return self.model_dump(exclude_unset=True)


class Provenance(_Gradual):
    """Where any folder came from."""

    kind: Literal["training", "analysis"] = "training"
    """`training` or `analysis`."""
    format_version: int = FORMAT_VERSION
    """A folder in an earlier format is upgraded as it is opened, and a later one is refused."""
    run_id: str | None = None
    """A random name for this run or analysis."""
    command: str | None = None
    """What was typed. An extended run joins the commands of its phases with `&&`."""
    versions: dict[str, str] = {}
    """Of Python and the main packages."""
    device: str | None = None
    """The processor or GPU that did the work."""
    status: str | None = None
    """A run is `running` (or killed), `finished`, `interrupted` or `failed`. An analysis has a
    status only while it is `interrupted`."""
    warnings: list[str] = []
    """Every warning that was printed."""
    seconds: dict[str, float] = {}
    """By phase. A run has `data`, `taggers`, `train` (optimisation alone), `validation`, `probes`,
    `checkpoints` and `test`. An analysis has `load`, `check`, `probes`, `similarity`, `trials`,
    `normalisation`, `map` (the main condition's curves and fits), `intervals`, `conditions`,
    `windows`, `connectivity`, `mds`, `ablation`, `pairs`, `effects`, `features` and `context`, and
    `over_training` for the earlier snapshots."""


class ModelFacts(_Gradual):
    """What any folder says of its model."""

    architecture: str | None = None
    """The shape in a few words."""
    level: str | None = None
    """What a token is: `word`, `char` or `subword`."""
    cell: str | None = None
    """The cell type or the family, such as `lstm` or `gpt2`."""
    recurrent: bool = True
    """False for a transformer or a state-space model."""
    sites: list[str] = []
    """The sites of each layer whose timescales can be mapped."""
    state: str | None = None
    """The site that is studied: `analysis.site`, or else the last of `sites`."""
    widths: list[int] = []
    """How many units that site has in each layer."""
    parameters: int | None = None
    """How many weights the model has."""
    max_context: int | None = None
    """The most tokens that the model reads at once; absent if it has no limit."""


class Scores(_Gradual):
    """How well some weights predict the held-out text."""

    valid_perplexity: float | None = None
    """On the validation split."""
    valid_bits_per_character: float | None = None
    """The same in bits, for a character model."""
    valid_bits_per_byte: float | None = None
    """The same in [bits per byte](text.md#bits-per-byte), which compares across tokenisers."""
    test_perplexity: float | None = None
    """On the test split."""
    test_bits_per_character: float | None = None
    """The same in bits, for a character model."""
    test_bits_per_byte: float | None = None
    """The same in bits per byte."""


class BestScores(Scores):
    step: int
    """The step of `best.ckpt`."""


class NgramScores(Scores):
    order: int | None = None
    """How many tokens an n-gram has."""
    training_tokens: int | None = None
    """How much of the training split was counted."""


class RunFacts(Scores):
    """What a training run adds. The scores are those of its last weights, once it has finished."""

    best: BestScores | None = None
    """The weights with the lowest validation loss."""
    ngram: NgramScores | None = None
    """The [baseline](training.md#perplexity), which is scored on the test split."""
    steps: int | None = None
    """How many updates were made."""
    tokens: int | None = None
    """How many tokens they read."""
    data_hash: str | None = None
    """A fingerprint of the corpus as it was split and tokenised."""
    precision: str | None = None
    """Of the arithmetic in training."""
    resumable: bool = False
    """Whether `resume=true` can continue it. A `Recorder`'s run is continued by its own loop."""
    working_folder: str | None = None
    """The folder that relative paths in the settings count from."""


class LoadCheck(Record):
    """How a model was read, and how it did on a sample of the text."""

    architecture: str
    """The shape in a few words."""
    format: str | None = None
    """The kind of file that it came from."""
    tokenizer: dict[str, Any] = {}
    """The settings with which the text was cut into tokens."""
    unknown_rate: float | None = None
    """The share of the text's tokens that the model does not know."""
    unknown_tokens: int | None = None
    """Their number."""
    perplexity: float | None = None
    """On the sample; `null` without a decoder."""
    shuffled_perplexity: float | None = None
    """On the same tokens, shuffled."""
    tokens: int = 0
    """How many tokens were scored."""


class TrainedTo(Record):
    test_perplexity: float | None
    """Of these weights."""
    ngram: NgramScores | None = None
    """The run's baseline."""


class TrialCounts(Record):
    count: int
    """How many trials there are."""
    random_contexts: int | None = None
    """The most that a trial has."""
    fingerprint: str | None = None
    """Of the raw text and the window."""
    unknown_rate: float | None = None
    """The share of unknown tokens in the intact sentences."""
    filters: list[tuple[str, int]] = []
    """Pairs of a filter and how many candidates it left."""


class AnalysisFacts(_Gradual):
    """What any analysis adds."""

    model: LoadCheck | None = None
    """The check of the model as it was loaded."""
    compare: str | None = None
    """The path of the second model."""
    compare_model: LoadCheck | None = None
    """The check of the second model."""
    order_gain: float | None = None
    """Nats a token by which the model does better on the text than on the same tokens shuffled, or
    than a uniform guess. Under 0.1, nothing is called learned."""
    layer: int = 0
    """The studied layer."""
    checkpoint_step: int | None = None
    """The step of the last snapshot, if its file says so."""
    snapshots: list[int] = []
    """The steps of a series; empty for a single checkpoint."""
    trials: TrialCounts | None = None
    """Those of the main condition; absent if no stage needed any."""
    left_out: dict[str, str] = {}
    """For each stage that the model cannot serve, a sentence that says why."""
    notes: list[str] = []
    """Plain sentences on whatever was empty, shortened or skipped."""
    trained_with: dict[str, Any] | None = None
    """The settings of the run that the checkpoint sits in."""
    training_status: str | None = None
    """That run's `status`."""
    training_run_id: str | None = None
    """That run's `run_id`."""
    trained_to: TrainedTo | None = None
    """The test scores, if these are the last or the best weights of a finished run."""
    custom_tables: list[dict[str, Any]] = []
    """The declarations of the tables that [your own stages](library.md#stage-and-job) gave."""


class About(AnalysisFacts, RunFacts, ModelFacts, Provenance):
    """All of summary.json that belongs to no one analysis. An absent entry has its default."""


@cache
def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):  # a checkout runs without being installed
            versions[package] = version(package)
    return versions


def provenance(kind: Literal["training", "analysis"], command: str | None) -> About:
    """The first entries of a new folder's summary."""
    return About(
        kind=kind,
        format_version=FORMAT_VERSION,
        run_id=uuid4().hex[:12],
        command=command,
        versions=_versions(),
        warnings=[],
        seconds={},
    )


class Stopwatch:
    def __init__(self, seconds: dict[str, float] | None = None) -> None:
        self.seconds = {} if seconds is None else seconds

    def add(self, phase: str, seconds: float) -> None:
        self.seconds[phase] = self.seconds.get(phase, 0.0) + seconds

    @contextmanager
    def __call__(self, phase: str) -> Iterator[None]:
        start = perf_counter()
        try:
            yield
        finally:
            self.add(phase, perf_counter() - start)
