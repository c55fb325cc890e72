import gc
import importlib.metadata
import logging
import os
import random
import signal
import sys
from contextlib import closing
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

# Tests run side by side, and many of them start further processes. This comes before PyTorch, which
# only the fixtures import, so that xdist's first process need not load it before the others start.
os.environ.update(OMP_NUM_THREADS="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
# Each of Lightning's Trainers looks through every installed package for callbacks.
importlib.metadata.entry_points = cache(importlib.metadata.entry_points)

ROOT = Path(__file__).parent.parent
NOUNS = """farmer river house garden horse letter window teacher market bridge doctor village
mountain kitchen soldier forest engine library sailor harbour painter valley station castle
merchant island orchard temple hunter meadow baker tower""".split()  # noqa: SIM905
VERBS = "saw found built crossed watched painted followed visited opened left".split()  # noqa: SIM905
ADJECTIVES = "old small quiet green young bright narrow heavy".split()  # noqa: SIM905
PREPOSITIONS = "near in behind with under from".split()  # noqa: SIM905
# For tests that need a map of timescales, but are not about it.
LITTLE_MAP = {"trials": 10, "random_contexts": 2, "normalisation_tokens": 200, "resamples": 0}
# The same for the stages on what units do.
LITTLE_FUNCTION = {"context_distances": [2, 16], "context_passages": 8, "feature_words": 1024}
LITTLE_FUNCTION |= {"window_passages": 16, "window_before": 16, "window_after": 8}
LITTLE_FUNCTION |= {"head_passages": 4}
SLOWEST = ("tests/cli/test_processes.py", "tests/report/", "tests/training/", "tests/release/")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is imported lasts until the end, so the garbage collector need not search it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(50_000)
        gc.enable()


def pytest_collection_modifyitems(items):
    """The slowest files go first, so that no worker ends alone."""
    items.sort(key=lambda item: not item.nodeid.startswith(SLOWEST))


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LM_DYNAMICS_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def no_waiting_for_the_disk():
    """Only a power cut could tell the difference. A closed file is still an error."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", os.fstat)
        yield


@pytest.fixture(scope="session")
def shared_data():
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the real data in ../shared/data is absent")
    return folder


def toy_sentence(rng, nouns):
    def thing():
        adjective = [rng.choice(ADJECTIVES)] * (rng.random() < 0.5)
        return " ".join([rng.choice(["the", "the", "a"]), *adjective, rng.choice(nouns)])

    def clause(phrases):
        places = [f"{rng.choice(PREPOSITIONS)} {thing()}" for _ in range(phrases)]
        return " ".join([thing(), rng.choice(VERBS), thing(), *places])

    if rng.random() < 0.5:
        return f"{clause(rng.randint(0, 3)).capitalize()}."
    return f"{clause(rng.randint(2, 5)).capitalize()}, and {clause(rng.randint(6, 8))}."


@pytest.fixture(scope="session")
def toy_text(tmp_path_factory):
    """Thirty made-up documents of about 1,700 words, each with nouns of its own."""
    rng, folder = random.Random(0), tmp_path_factory.mktemp("toy_text")
    for number in range(30):
        nouns = rng.sample(NOUNS, 8)
        paragraphs = [" ".join(toy_sentence(rng, nouns) for _ in range(5)) for _ in range(12)]
        (folder / f"story-{number:02}.txt").write_text("\n\n".join(paragraphs) + "\n")
    return folder


@pytest.fixture(scope="session")
def story(toy_text):
    """One of those documents. A run on it spends next to no time on validation."""
    return toy_text / "story-00.txt"


@pytest.fixture(scope="session")
def toy_documents(toy_text):
    from lm_dynamics.text.reading import read_text
    from lm_dynamics.text.tokenizer import Tokenizer

    return read_text(toy_text, Tokenizer())


@pytest.fixture(scope="session")
def make_model():
    """An untrained model that knows every token of `toy_text`."""
    from lm_dynamics.models.language_model import LanguageModel
    from lm_dynamics.models.recurrent.network import Architecture, RecurrentNetwork
    from lm_dynamics.text.tokenizer import Tokenizer
    from lm_dynamics.text.vocabulary import Vocabulary

    def make(cell="lstm", widths=(8, 8), level="word", seed=0):
        tokenizer = Tokenizer(level=level)
        words = [
            "The",
            "A",
            "the",
            "a",
            ",",
            ".",
            "and",
            *NOUNS,
            *VERBS,
            *ADJECTIVES,
            *PREPOSITIONS,
        ]
        tokens = words if level == "word" else sorted(set(" ".join(words)))
        vocabulary = Vocabulary(["<unk>", tokenizer.eos_token, *tokens])
        architecture = Architecture(cell, len(vocabulary), 6, tuple(widths))
        if cell == "projected_lstm":
            sizes = tuple(max(3, width // 8) for width in widths)
            architecture = replace(architecture, cell="lstm", proj_sizes=sizes)
        return LanguageModel(RecurrentNetwork.from_seed(architecture, seed), vocabulary, tokenizer)

    return make


@pytest.fixture(scope="session")
def make_subwords(toy_text):
    """A byte-level BPE tokenizer of `transformers`, so small that it splits most words."""

    @cache
    def make(size=330):
        from tokenizers import ByteLevelBPETokenizer
        from transformers import PreTrainedTokenizerFast

        trained = ByteLevelBPETokenizer()
        files = sorted(map(str, toy_text.iterdir()))
        trained.train(files, size, special_tokens=["<|end|>"], show_progress=False)
        return PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<|end|>")

    return make


@pytest.fixture(scope="session")
def make_hf(make_subwords):
    """A tiny random model of `transformers` with two blocks of width 16, and its tokenizer."""

    def make(family="gpt2", seed=0, tokens=330, **settings):
        import torch
        from transformers import AutoConfig, AutoModelForCausalLM

        tokenizer = make_subwords(tokens)
        shape = {"vocab_size": len(tokenizer), "hidden_size": 16, "num_hidden_layers": 2}
        shape |= {"bos_token_id": 0, "eos_token_id": 0, "initializer_range": 0.3}
        if family != "mamba":
            shape |= {"num_attention_heads": 2, "max_position_embeddings": 256}
            shape |= {"n_inner" if family == "gpt2" else "intermediate_size": 24}
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            config = AutoConfig.for_model(family, **shape | settings)
            return AutoModelForCausalLM.from_config(config).eval(), tokenizer

    return make


@pytest.fixture(scope="session")
def make_job():
    from lm_dynamics.pipeline.material import Material, Training
    from lm_dynamics.pipeline.plan import make_plan
    from lm_dynamics.pipeline.stages import Job

    def make(model, documents, settings, seed=0):
        plan = make_plan(model, settings, seed)
        return Job(model, Material(documents, Training(model), plan), plan)

    return make


@pytest.fixture(scope="session")
def tiny(toy_text):
    """Overrides for a run that takes a second or two."""
    return [
        f"data.path={toy_text}",
        "model.hidden_size=12",
        "trainer.batch_size=8",
        "trainer.sequence_length=12",
        "trainer.max_steps=30",
        "trainer.validate_every=10",
        "probes.steps=[0,5,30]",
        "probes.tagger_steps=15",
        "probes.tagger_width=8",
        "probes.rank=4",
        "probes.words=1500",
        "probes.concentration_tokens=4000",
    ]


@pytest.fixture(scope="session")
def start_run(tiny):
    """A tiny run, with further overrides, that is ready to `fit`."""
    from lm_dynamics.cli.overrides import Grammar, read_overrides
    from lm_dynamics.cli.runs import TRAIN
    from lm_dynamics.training.run import TrainingRun

    grammar = Grammar("train", TRAIN.settings)

    @cache
    def composed(overrides):
        return read_overrides(grammar, [*tiny, *overrides])

    return lambda out, *overrides: TrainingRun(TRAIN.settings(**composed(overrides), out=str(out)))


@pytest.fixture(scope="session")
def train(start_run):
    """Train a tiny model into `out`, in this process and without a report."""

    def run(out, *overrides, watchers=()):
        with closing(start_run(out, *overrides)) as started:
            started.fit(watchers)
        return out

    return run


@pytest.fixture(scope="session")
def trained_run(train, tmp_path_factory):
    """The folder of a probed word LSTM. Read it; do not write to it."""
    return train(tmp_path_factory.mktemp("trained") / "run", "optimizer=fast")


@pytest.fixture
def like_a_large_model(monkeypatch):
    """Even the smallest products go to oneDNN, with packed weights."""
    monkeypatch.setattr("lm_dynamics.models.arithmetic._FEWEST_WEIGHTS", 0)


@pytest.fixture
def no_report(monkeypatch):
    for name in ("write_report", "draw_report"):
        monkeypatch.setattr(f"lm_dynamics.api.reports.{name}", lambda *_: None)


@pytest.fixture
def no_pictures(monkeypatch):
    """A report makes its figures and its page, but does not have matplotlib render the figures."""

    def save_none(figures, _folder):
        dict(figures)
        return {}

    monkeypatch.setattr("lm_dynamics.report.writing.save_figures", save_none)


@pytest.fixture
def command(capsys, monkeypatch):
    """Run train, analyze or report in this process -> its exit status, stdout and stderr."""
    import torch

    from lm_dynamics.cli import main
    from lm_dynamics.report import look

    # Embedding TrueType takes nearly half of a report's time. report/test_writing.py checks it.
    monkeypatch.setitem(look._STYLE, "pdf.fonttype", 3)
    log = logging.getLogger("lm_dynamics")
    for attribute in ("handlers", "propagate"):
        monkeypatch.setattr(log, attribute, getattr(log, attribute))
    handler = signal.getsignal(signal.SIGTERM)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [str(ROOT / f"{name}.py"), *map(str, arguments)])
        try:
            getattr(main, name)()
        except SystemExit as stop:
            return stop.code, *capsys.readouterr()
        return 0, *capsys.readouterr()

    yield run
    log.setLevel(logging.NOTSET)
    signal.signal(signal.SIGTERM, handler)
    torch.set_flush_denormal(False)


def typed(settings):
    """Settings of `analyze` as the command's overrides."""
    return [f"analysis.{name}={value}" for name, value in settings.items()]


def contents(tables):
    """What the report of these tables holds: its `sections`, `findings` and `figures()`."""
    from lm_dynamics.api.results import REPORTED
    from lm_dynamics.report.writing import contents_of

    return contents_of(tables, REPORTED)


def findings(tables, analysis=None):
    """By measure, the first finding of each, as a record."""
    report = contents(tables)
    sections = [(name, s) for name, s in report.sections if analysis in (None, name)]
    return {each.measure: each for each in reversed(replace(report, sections=sections).findings)}


def drawn(tables, plot):
    """One figure as the report draws it, with its table, or None."""
    report = contents(tables)
    sections = [(n, replace(s, plots=[plot] * (plot in s.plots))) for n, s in report.sections]
    return next(
        ((figure, rows) for _, rows, figure in replace(report, sections=sections).figures()), None
    )
