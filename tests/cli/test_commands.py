import random
import re
import shutil
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import lm_dynamics
from lm_dynamics import LMDynamicsError, Results, analyze
from tests.conftest import LITTLE_FUNCTION, LITTLE_MAP, typed

SMALL = {"trials": 12, "passages": 4, "passage_tokens": 100, "resamples": 10, "matched_groups": 3}
SMALL |= {"random_contexts": 3, "normalisation_tokens": 200, **LITTLE_FUNCTION}
QUICK = typed(SMALL)


def one_error(stderr):
    assert stderr.count("error: ") == 1 and "Traceback" not in stderr
    return stderr[stderr.index("error: ") :]


@pytest.mark.usefixtures("no_pictures")
def test_a_run_trained_without_probes_gets_the_live_values_later_without_its_corpus(
    command, tiny, toy_text, trained_run, tmp_path
):
    corpus, run = shutil.copytree(toy_text, tmp_path / "my corpus (é)"), tmp_path / "step=3"
    status, out, _ = command(
        "train", *tiny, "optimizer=fast", "probes=none", f"data.path={corpus}", f"out={run}"
    )
    assert status == 0 and "perplexity" in out and str(run / "report.html") in out
    shutil.rmtree(corpus)
    assert command("analyze", f"checkpoint={run}", *QUICK, f"out={tmp_path / 'a'}")[0] == 0
    later, live = Results.read(tmp_path / "a"), Results.read(trained_run)
    probed = live.metrics[live.metrics.metric.isin(later.metrics.metric)].reset_index(drop=True)
    assert {"svcca", "gradient_concentration"} <= set(probed.metric)
    pd.testing.assert_frame_equal(later.metrics, probed, atol=1e-6, rtol=0, check_dtype=False)
    assert set(later.over_training.step) == set(later.self_similarity.step) == {0, 5, 30}


@pytest.mark.usefixtures("no_report")
def test_the_library_gives_the_commands_tables_and_writes_nothing(
    command, trained_run, toy_text, tmp_path, monkeypatch
):
    best, first = (trained_run / "checkpoints" / f"{n}.ckpt" for n in ("best", "step-000000"))
    text = tmp_path / "text.txt"
    text.write_text("\n\n".join(path.read_text() for path in sorted(toy_text.iterdir())[:8]))
    asked = [f"checkpoint={best}", f"text={text}", f"compare={first}", "analysis.ablate=[1,2]"]
    assert command("analyze", *asked, *QUICK, "seed=3", f"out={tmp_path / 'out'}")[0] == 0
    saved = Results.read(tmp_path / "out")
    (empty := tmp_path / "empty").mkdir()
    monkeypatch.chdir(empty)
    model, other = lm_dynamics.load(best), lm_dynamics.load(first)
    ours = lm_dynamics.analyze(
        model, text.read_text(), compare=other, seed=3, ablate=[1, 2], **SMALL
    )
    assert set(ours) == set(saved) and not list(empty.iterdir())
    for name in ("units", "conditions", "ablation", "similarity"):
        assert ours[name].to_csv(index=False) == (tmp_path / "out" / f"{name}.csv").read_text()
    pd.testing.assert_frame_equal(ours.claims, saved.claims, check_dtype=False)
    assert np.array_equal(ours.curves["difference_1"], saved.curves["difference_1"])
    unnamed = [re.sub(rf"\S*{first.name}; ", "", sentence) for sentence in saved.findings()]
    assert ours.findings() == unnamed and ours.figures()


def test_the_analysis_of_a_run_carries_its_cuts_and_extensions(train, tmp_path):
    often = ["probes=none", "trainer.validate_every=2", "resume=true"]
    live = Results.read(train(train(tmp_path, *often), *often, "trainer.max_steps=34")).metrics
    later = lm_dynamics.analyze(tmp_path, preset="none", probes={"taggers": []}).metrics
    marks = [table.query("metric in ['rate_cut', 'phase']") for table in (live, later)]
    assert set(marks[0].metric) == {"rate_cut", "phase"} and later.step.is_monotonic_increasing
    assert (
        marks[0][["step", "value"]].values.tolist() == marks[1][["step", "value"]].values.tolist()
    )


@pytest.mark.parametrize(
    "name, override, named",
    [
        ("train", "data.path=", "data.path= has no value"),
        ("train", "--config-dir=nowhere", "nowhere is not a folder"),
        ("train", "out={file}/run", "is a file"),
        ("analyze", "out={file}", "is a file"),
    ],
)
def test_a_slip_is_named_before_any_work(command, tmp_path, name, override, named):
    (file := tmp_path / "notes.txt").touch()
    other = "checkpoint=absent.pt" if name == "analyze" else "data.path=absent.txt"
    status, _, stderr = command(name, other, override.format(file=file))
    assert status == 1 and named in one_error(stderr)


def test_a_signal_during_the_final_scoring_loses_nothing(command, tiny, tmp_path, monkeypatch):
    def signalled(*_):
        signal.raise_signal(signal.SIGTERM)
        return 1.0

    monkeypatch.setattr("lm_dynamics.training.run.split_loss", signalled)
    monkeypatch.setattr("lm_dynamics.api.reports.write_report", lambda folder: folder)
    status, out, stderr = command("train", *tiny, "probes=none", f"out={tmp_path}")
    summary = Results.read(tmp_path).summary
    assert status == 143 and "Report:" in out and "complete" in stderr
    assert (summary["status"], summary["test_perplexity"]) == ("finished", pytest.approx(np.e))


def test_a_checkpoint_copied_away_from_its_run_asks_for_a_text(command, trained_run, tmp_path):
    copy = shutil.copy(trained_run / "checkpoints" / "best.ckpt", tmp_path)
    status, _, stderr = command("analyze", f"checkpoint={copy}", f"out={tmp_path / 'out'}")
    assert status == 1 and "text=" in one_error(stderr) and not (tmp_path / "out").exists()


def test_an_analysis_never_writes_into_another_run(command, trained_run):
    status, _, stderr = command("analyze", f"checkpoint={trained_run}", f"out={trained_run}")
    assert status == 1 and "not empty" in one_error(stderr)


@pytest.mark.parametrize(
    "content", [None, b"", random.Random(0).randbytes(20_000), b"Far too short."], ids=range(4)
)
def test_a_corpus_that_cannot_be_used_ends_in_one_message(command, tmp_path, content):
    if content is not None:
        (tmp_path / "corpus.txt").write_bytes(content)
    status, _, stderr = command("train", f"data.path={tmp_path}/corpus.txt", f"out={tmp_path}/o")
    assert status == 1 and "corpus.txt" in one_error(stderr) and not (tmp_path / "o").exists()


@pytest.mark.parametrize("rate", ["1e6", "1e15", "1e38"])
def test_a_rate_that_diverges_ends_in_one_message_and_a_report(
    command, tiny, tmp_path, request, rate
):
    if rate != "1e6":
        request.getfixturevalue("no_pictures")
    status, _, stderr = command(
        "train", *tiny, f"optimizer.learning_rate={rate}", f"out={tmp_path}"
    )
    assert status == 1 and "optimizer.learning_rate" in one_error(stderr)
    assert lm_dynamics.load(tmp_path / "checkpoints" / "last.ckpt").origin.step == 0
    assert (tmp_path / "report.html").exists()


@pytest.mark.usefixtures("no_pictures")
def test_a_sweep_gives_separate_runs_which_lm_report_pools(command, tiny, tmp_path):
    assert command("train", "-m", *tiny, "seed=1,2", "probes=none", f"out={tmp_path}/s")[0] == 0
    runs = [Results.read(tmp_path / "s" / f"seed-{seed}") for seed in (1, 2)]
    assert [run.config["seed"] for run in runs] == [1, 2]
    assert len({run.summary["valid_perplexity"] for run in runs}) == 2
    status, out, _ = command("report", *(run.folder for run in runs), f"out={tmp_path}/both")
    assert status == 0 and str(tmp_path / "both" / "report.html") in out
    status, _, stderr = command("report", runs[0].folder, f"out={runs[1].folder}")
    assert status == 1 and "holds a run" in one_error(stderr)


def test_held_out_names_the_runs_own_text(trained_run, make_model, story):
    small = {"untrained": False, "passages": 2, "passage_tokens": 50, "matched_groups": 0}
    small |= LITTLE_MAP | LITTLE_FUNCTION
    best = trained_run / "checkpoints" / "best.ckpt"
    mine = analyze(best, ablate=[1], **small)
    named = analyze(
        best, story, ablate=[1], ablation_text="held_out", compare_text="held_out", **small
    )
    assert named.passages == mine.passages and len(mine.passages) == 2
    assert named.trials["shared"].tolist() != mine.trials["shared"].tolist()
    with pytest.raises(LMDynamicsError, match="has no held_out text"):
        analyze(make_model(), story, ablation_text="held_out", **small)


@pytest.mark.usefixtures("no_pictures")
def test_someone_elses_snapshots_are_mapped_and_probed(command, make_model, toy_text, tmp_path):
    words = list(make_model().vocabulary.tokens)
    (tmp_path / "vocab.txt").write_text("\n".join(words) + "\n")
    for epoch in (2, 10):
        torch.manual_seed(epoch)
        layers = {
            "emb": nn.Embedding(len(words), 6),
            "core": nn.GRU(6, 9),
            "out": nn.Linear(9, len(words)),
        }
        torch.save({"net": nn.ModuleDict(layers).state_dict()}, tmp_path / f"epoch={epoch}.pt")
    status, _, stderr = command(
        "analyze",
        f"checkpoint={tmp_path}/epoch*.pt",
        f"vocab={tmp_path}/vocab.txt",
        f"data.path={toy_text}",
        *["analysis=timescales", *typed(LITTLE_MAP)],
        *["probes.taggers=[topic]", "probes.tagger_steps=5", "probes.tagger_width=8"],
        f"out={tmp_path / 'out'}",
    )
    assert status == 0, stderr
    outcome = Results.read(tmp_path / "out")
    assert outcome.over_training.groupby("step").size().to_dict() == {2: 9, 10: 9}
    for metric in ("svcca", "gradient_concentration"):
        assert set(outcome.metrics.step[outcome.metrics.metric == metric]) == {2, 10}


def test_a_run_is_probed_again_after_its_treebank_has_gone(train, tmp_path):
    rng, tags = random.Random(0), {"the": "DET", "old": "ADJ", "river": "NOUN", "saw": "VERB"}
    lines = [
        "".join(f"{n}\t{w}\t_\t{tags[w]}\t_\t_\t0\t_\t_\t_\n" for n, w in enumerate(words, 1))
        for words in (rng.choices(list(tags), k=10) for _ in range(200))
    ]
    (treebank := tmp_path / "mine.conllu").write_text("\n".join(lines) + "\n")
    run = train(tmp_path / "run", f"probes.treebank={treebank}", "probes.taggers=[pos]")
    treebank.unlink()
    live, later = (
        r.metrics.query("metric == 'cka'") for r in (Results.read(run), analyze(run, preset="none"))
    )
    assert len(live) and np.allclose(live.value, later.value)


def test_a_blank_line_can_be_named_as_the_document_separator(command):
    status, out, _ = command("train", "data.document_separator=", "--cfg")
    assert status == 0 and "document_separator: ''" in out
