"""The study at a tiny size, and a made-up task on which its measure of agreement must respond.

tests/analyses/recall has the like for recall.
"""

import random
import runpy
import shlex
import shutil
from contextlib import closing
from types import SimpleNamespace

import pandas as pd
import pytest

import lm_dynamics
from lm_dynamics.cli.replicate_plan import ReplicateSettings, plan_jobs
from lm_dynamics.cli.runs import TRAIN
from lm_dynamics.core.tables import read_table
from lm_dynamics.study.designs import STUDIES, chosen_rate
from lm_dynamics.study.verdicts import PARTS, run_statistics
from lm_dynamics.training.run import TrainingRun
from tests.analyses import stimuli
from tests.cli import forked
from tests.conftest import ROOT

pytestmark = pytest.mark.slow

TRAINING = """model.hidden_size=16 trainer.batch_size=2 trainer.max_steps=20 trainer.precision=32
trainer.validate_every=20 probes.steps=[0,3,10,20] probes.tagger_steps=15 probes.tagger_width=8
probes.rank=4 probes.words=1500 probes.concentration_tokens=4000 probes.ngram_tokens=500
trainer.limit_val_batches=1.0"""
ANALYSIS = """analysis.trials=10 analysis.random_contexts=2 analysis.normalisation_tokens=300
analysis.window_passages=16 analysis.resamples=5 analysis.passages=3 analysis.passage_tokens=60
analysis.matched_groups=2 analysis.conditions=[shuffled] analysis.context_distances=[2,16]
analysis.context_passages=8 analysis.carrier_passages=4 analysis.directions=2"""
NO_REPORT = (
    "import lm_dynamics.api.reports as r; r.write_report = r.draw_report = lambda *_: None\n"
)


@pytest.mark.usefixtures("no_pictures")
@pytest.mark.parametrize("name", ["architectures", "gpu"])
def test_a_study_runs_in_pieces_and_is_imported(
    name, command, toy_text, make_hf, tmp_path, monkeypatch
):
    def start(arguments, **more):
        return forked.Forked([*arguments[:2], NO_REPORT + arguments[2], *arguments[3:]], **more)

    bodies = [f"transformers.models.{each}.modeling_{each}" for each in ("llama", "mamba2")]
    monkeypatch.setattr(forked, "_IMPORTED", [*forked._IMPORTED, *bodies])
    monkeypatch.setattr("lm_dynamics.cli.replicate.subprocess", SimpleNamespace(Popen=start))
    monkeypatch.setattr("lm_dynamics.cli.replicate_plan.RATES", (0.0015, 0.012))
    monkeypatch.syspath_prepend(ROOT / "docs")
    for part in make_hf():
        part.save_pretrained(tmp_path / "published")
    out, docs = tmp_path / "out", tmp_path / "docs"
    shutil.copytree(ROOT / "docs", docs, ignore=shutil.ignore_patterns("study"))
    typed = f"""study={name} corpus={toy_text} text={toy_text / "story-00.txt"} treebank=null
    reading={stimuli.saved(tmp_path)["reading"]} pretrained.distilgpt2={tmp_path / "published"}
    train='{TRAINING}' analyze='{ANALYSIS}' seeds=[0] jobs=1 out={out}"""
    take = runpy.run_path(str(ROOT / "docs" / "import_study.py"))["main"]

    def imported_after(*more):
        status, _, errors = command("replicate", *shlex.split(typed.replace("\n", " ")), *more)
        assert status == 0, errors
        take(out, docs / "claims.md")
        return read_table(docs / "study" / "plan.json")

    assert list(imported_after("only=[transformer]")) == ["transformer"]
    first = (out / "logs" / "transformer-0-analysis.log").read_text()
    plan = imported_after()
    assert (out / "logs" / "transformer-0-analysis.log").read_text() == first
    assert set(plan) == {*STUDIES[name].models, "distilgpt2"}
    for model in STUDIES[name].matched:
        rate = chosen_rate({float(k): v for k, v in plan[model]["grid"].items()})
        config = read_table(out / "runs" / f"{model}-0" / "config.yaml")
        assert config["optimizer"]["learning_rate"] == plan[model]["rate"] == rate

    # The toy text has no words for the built-in pairs, which Q6c and Q6d need.
    new = {n for n, p in PARTS.items() if n[0] == "Q" and n > "Q5" and not p.is_check}
    kept, reported = (pd.read_csv(f / "questions.csv") for f in (docs / "study", out / "report"))
    kept, reported = (rows[rows["part"].isin(new)] for rows in (kept, reported))
    asked = kept.groupby("model")["part"].agg(set)
    assert asked["transformer"] == asked["mamba"] == new - {"Q6c", "Q6d", "Q7a", "Q8a", "Q8b"}
    assert asked["lstm_timescales"] == new - {"Q6c", "Q6d", "Q7b"}
    assert asked["distilgpt2"] == {"Q6b", "Q7b", "Q7c"}
    values = (rows.set_index(["part", "model"])["value"].sort_index() for rows in (kept, reported))
    pd.testing.assert_series_equal(*values)
    page = (docs / "claims.md").read_text("utf-8")
    assert "| transformer | mamba |" in page and "| in passages of 128 words |" in page


@pytest.mark.parametrize("name", ["architectures", "gpu"])
def test_the_matched_bodies_are_within_a_tenth_in_parameters(name, toy_text, tmp_path):
    sizes = []
    for job in plan_jobs(ReplicateSettings(study=name, seeds=[0], corpus=str(toy_text)), tmp_path)[
        :4
    ]:
        values = job.calls[0].values | {
            "out": str(job.calls[0].folder),
            "probes": {"enabled": False},
        }
        with closing(TrainingRun(TRAIN.settings(**values))) as run:
            model = run.module.model
        words = len(model.vocabulary)
        sizes.append(sum(w.numel() for w in model.network.parameters() if len(w) != words))
    assert max(sizes) < 1.1 * min(sizes)


@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("agrees_with", ["subject", "nearest noun"])
def test_agreement_across_a_distractor_is_seen_in_a_language_that_has_it(
    agrees_with, train, tmp_path
):
    rng = random.Random(0)

    def sentence():
        numbers = [rng.randrange(2) for _ in range(rng.randint(1, 2))]
        nouns = [rng.choice(["king", "dog", "girl", "poet"]), rng.choice(["house", "tree", "road"])]
        phrases = " near the ".join(noun + "s" * n for noun, n in zip(nouns, numbers, strict=False))
        is_plural = numbers[0 if agrees_with == "subject" else -1]
        return f"The {phrases} {rng.choice(['sing', 'run', 'walk'])}{'s' * (not is_plural)}."

    (text := tmp_path / "text.txt").write_text("".join(f"{sentence()}\n\n" for _ in range(6000)))
    overrides = f"""data.path={text} optimizer=fast optimizer.loss=exact model.hidden_size=48
    model.embedding_gain=6 model.dropout=0 trainer.max_steps=600 trainer.validate_every=600
    probes.enabled=false probes.steps=[0,10,30,100,200,400,600]"""
    run = train(tmp_path / "run", *overrides.split())
    asked = {"function": ["pairs", "windows"], "window_passages": 32, "probes": {"enabled": False}}
    results = lm_dynamics.analyze(run, text, enabled=False, **asked)
    rows = run_statistics(results, with_onsets=True)
    onset = rows.set_index("item")["value"]["agreement across a distractor"]
    gates = rows.set_index("part").loc[["gate-simple", "gate-distractor"]]
    if agrees_with == "subject":
        assert gates["value"].min() > 0.95 and set(gates["unmet"]) == {""} and 10 < onset < 600
    else:
        assert gates["unmet"].tolist() == ["", "gate-distractor"] and pd.isna(onset)
