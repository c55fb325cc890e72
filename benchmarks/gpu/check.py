"""The rows of the table. A cell's failure is noted, and the others are still filled in."""

import multiprocessing
import os
import re
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import NamedTuple

from benchmarks.gpu.material import write_large_vocabulary, write_material
from benchmarks.gpu.numbers import largest_error
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.api.results import Results
from lm_dynamics.cli.process import importing

MOST_SECONDS = 600  # of one call, so that one that hangs does not hide the table
ALL = "all models"  # in the place of one
OF_MODELS = {
    "word_lstm": ("trainer.sequence_length=24", "analysis.site=cell"),
    "word_gru": ("trainer.sequence_length=24", "analysis.site=hidden"),
    "transformer": ("trainer.sequence_length=104", "analysis.site=block"),
    "mamba": ("trainer.sequence_length=104", "analysis.site=head"),
}
TRAINING = """optimizer=fast optimizer.decoder_bias=zero model.dropout=0.05
trainer.batch_size=8 trainer.log_every=5 probes.pairs=agreement probes.tagger_steps=15
probes.tagger_width=8 probes.rank=4"""
ANALYSIS = """function=all warmup=10 z=2 ablate=[0,1] directions=1 effect_drop=0.02
carrier_passages=4"""


class Size(NamedTuple):
    """Of the check. The defaults are for a GPU."""

    models: dict[str, int] = dict.fromkeys(OF_MODELS, 2)  # with their depths
    lines: int = 60  # of a document
    training: str = """model.hidden_size=64 optimizer.learning_rate=0.01 trainer.max_steps=400
    probes.steps=[0,100,400] probes.words=4000 probes.concentration_tokens=8000"""
    analysis: str = """conditions=[shuffled] trials=30 random_contexts=10 normalisation_tokens=4000
    resamples=20 passages=10 passage_tokens=80 direction_passages=4 context_distances=[2,10,50]
    context_passages=16 feature_words=4096 window_passages=64 window_before=32 window_after=16
    head_passages=8 effect_pairs=80"""
    reported: tuple[str, ...] = ("word_lstm",)  # reports are slow to draw, and use no device
    tests: str = "gpu"  # their markers
    timed: tuple[str, ...] = ("word_lstm", "transformer", "mamba")
    words: int = 33_278  # of the vocabulary with which training is timed: WikiText-2's
    steps: int = 30
    widths: tuple[int, int] = (650, 512)  # of the timed maps' recurrent model, and of the others
    trials: tuple[int, int] = (77, 30)  # and the random contexts of each


TINY = Size(
    models={"word_lstm": 2, "transformer": 2, "mamba": 1},
    lines=6,
    training="""model.hidden_size=16 optimizer.learning_rate=0.05 trainer.max_steps=20
    probes.steps=[0,20] probes.words=1000 probes.concentration_tokens=1000 probes.ngram_tokens=500
    probes.taggers=[pos] probes.recall_pairs=2""",
    analysis="""trials=10 random_contexts=2 normalisation_tokens=200 resamples=0 untrained=false
    passages=2 passage_tokens=20 direction_passages=0 context_distances=[2,8] context_passages=8
    feature_words=1024 window_passages=16 window_before=8 window_after=8 head_passages=4
    effect_pairs=8""",
    reported=(),
    tests="gpu and not slow",
    timed=("word_lstm", "transformer"),
    words=200,
    steps=1,
    widths=(16, 16),
    trials=(10, 2),
)


class Failure(Exception):
    """Its arguments are what went wrong, and the traceback if there is one."""


def _work(job, arguments, is_simulated, log):
    with log.open("a") as file:
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    try:
        with importing():
            from benchmarks.gpu import jobs, simulated

        with simulated.simulated_cuda() if is_simulated else nullcontext():
            return getattr(jobs, job)(*arguments)
    except (Exception, SystemExit) as error:
        traceback.print_exc()
        cause = (isinstance(error, SystemExit) and error.__context__) or error
        raise Failure(f"{type(cause).__name__}: {cause}", traceback.format_exc()) from None


class Check:
    """`cells` has each row's text by model, and `failures` the reason of each cell that failed."""

    def __init__(self, folder, size, is_simulated):
        self.folder, self.size, self.is_simulated = folder, size, is_simulated
        rows = ["train.py", "analyze.py", *(each.name for each in ANALYSES)]
        rows += ["time of a training step", "time of a map", "tests marked gpu"]
        self.cells, self.failures = {row: {} for row in rows}, {}
        self._worker = None

    def call(self, job, *arguments, log="check", on_device=True):
        """Another process runs it. One that fails is replaced: a CUDA error spoils later calls."""
        self._worker = self._worker or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        given = job, arguments, self.is_simulated and on_device, self.folder / f"{log}.log"
        try:
            return self._worker.submit(_work, *given).result(MOST_SECONDS)
        except BaseException as error:
            for process in () if isinstance(error, Failure) else multiprocessing.active_children():
                process.kill()
            self.close()
            if isinstance(error, TimeoutError):
                raise Failure(f"it had not ended after {MOST_SECONDS} seconds", "") from None
            raise

    def close(self):
        if self._worker:
            self._worker.shutdown()
        self._worker = None

    @contextmanager
    def cell(self, row, model):
        try:
            yield self.cells[row]
        except Exception as error:
            is_explained = isinstance(error, Failure | AssertionError) and error.args
            self.fail(row, model, error.args[0] if is_explained else repr(error))

    def fail(self, row, model, reason):
        self.cells[row][model], self.failures[row, model] = "FAILED", reason

    def run(self, device, progress):
        write_material(self.folder, self.size.lines)
        write_large_vocabulary(self.folder / "corpus", self.size.words)
        for model in self.size.models:
            progress(f"Training and analysing {model}")
            self.commands(model, device)
        for row in (each.name for each in ANALYSES):
            if set(self.cells[row].values()) == {"n/a"}:
                self.fail(row, ALL, "no model gave a number to compare")
        for model in self.size.timed:
            progress(f"Timing {model}")
            self.times(model)
        progress("Running the tests marked gpu")
        with self.cell("tests marked gpu", ALL) as cells:
            cells[ALL] = f"{self.call('marked_tests', self.size.tests, log='tests')} passed"

    def commands(self, model, device):
        """Train on the device, and analyse that run there and on the CPU."""
        folder, size, (shape, site) = self.folder, self.size, OF_MODELS[model]
        files, broken, run = (
            [f"reading={folder}/times.tsv", f"suites={folder}/suite.json"],
            [],
            None,
        )
        training = [f"model={model}", f"model.num_layers={size.models[model]}", shape]
        training += [f"data.path={folder}/text", *(f"probes.{each}" for each in files)]
        training += f"{TRAINING} {size.training}".split()
        with self.cell("train.py", model) as cells:
            run = self.command("train", model, [*training, "trainer=gpu"], broken, device)
            first, *_, last = run.curve("train_loss")
            assert last < first, f"its loss went from {first:.2f} to {last:.2f}"
            cells[model] = f"ok, loss {first:.1f} to {last:.1f}"
        with self.cell("analyze.py", model) as cells:
            # Unless it is told to probe, an analysis copies what the probes recorded in training.
            probing = ["probes.enabled=true"]
            asked = [site, *files, *(probing if run is None else [])]
            if run is None:  # the analyses can be checked all the same
                run = self.command("train", model, [*training, "trainer.accelerator=cpu"], broken)
            asked += [f"checkpoint={run.folder}", f"compare={run.folder}/checkpoints/last.ckpt"]
            asked += [f"analysis.{each}" for each in f"{ANALYSIS} {size.analysis}".split()]
            found = self.command("analyze", model, [*asked, "accelerator=cuda"], broken, device)
            expected = self.command("analyze", model, [*asked, *probing, "accelerator=cpu"], broken)
            assert not expected.summary["probes"]["recorded_steps"], "the CPU copied the probes"
            cells[model] = "ok"
            self.compare(model, expected.tables, found.tables, broken)

    def command(self, name, model, overrides, broken, device=None):
        """If an analysis fails, it joins the `broken` ones, and the others are run without it."""
        log = f"{model}-{name}" + "-cpu" * (device is None)
        while True:
            out = self.folder / (log + f"-{len(broken)}" * bool(broken))
            arguments = (
                name,
                [*overrides, f"out={out}"],
                broken,
                bool(device) and model in self.size.reported,
            )
            try:
                self.call("command", *arguments, log=log, on_device=bool(device))
            except Failure as failure:
                reason, trace = failure.args
                culprits = re.findall(r"lm_dynamics/analyses/(\w+)/", trace)
                if not (culprits := [each for each in culprits if each not in broken]):
                    raise
                broken.append(culprits[0])
                self.fail(culprits[0], model, f"{reason} (in {name}.py)")
            else:
                results = Results.read(out)
                used = results.summary["device"]
                assert device in (None, used), f"it ran on {used}"
                return results

    def compare(self, model, expected, found, broken=()):
        for name in (each.name for each in ANALYSES if each.name not in broken):
            with self.cell(name, model) as cells:
                error = largest_error(name, expected, found)
                cells[model] = "n/a" if error is None else f"ok, {error:.0e}"

    def times(self, model):
        size, log = self.size, f"{model}-timing"
        with self.cell("time of a training step", model) as cells:
            arguments = model, self.folder / "corpus", size.words, size.steps
            cells[model] = _beside(*self.call("training_step", *arguments, log=log))
        with self.cell("time of a map", model) as cells:
            trials, contexts = size.trials
            settings = {"trials": trials, "random_contexts": contexts, "warmup": trials}
            settings["normalisation_tokens"] = 20 * trials
            arguments = model, self.folder / "text", size.widths[model != "word_lstm"], settings
            cells[model] = _beside(*self.call("timescales", *arguments, log=log))

    def table(self):
        """In Markdown. A cell that could not be filled in, or has no check, holds a dash."""
        models = self.size.models
        rows = [["check", *models], ["-"] * (1 + len(models))]
        for row, cells in self.cells.items():
            across = [cells[ALL], *[""] * (len(models) - 1)] if ALL in cells else []
            rows.append([row, *(across or (cells.get(model, "-") for model in models))])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        rows[1] = ["-" * width for width in widths]
        return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _beside(ours, plain):
    return f"{1000 * ours:,.1f} ms, {plain / ours:.2f}x"
