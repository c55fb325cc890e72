import copy
import os
import pickle
import re
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from matplotlib.backends.backend_agg import FigureCanvasAgg

from lm_dynamics import analyze
from lm_dynamics.api.reports import write_report
from lm_dynamics.checkpoints.native import save
from lm_dynamics.core.metrics import Row, rows_table
from lm_dynamics.core.tables import read_tables, write_tables
from lm_dynamics.report.look import house_style
from tests.analyses.effects import test_stage as by_hand

CORE = [2, 5, 11, 17, 23]
SMALL = {
    "trials": 10,
    "random_contexts": 3,
    "normalisation_tokens": 300,
    "window_passages": 16,
    "resamples": 10,
    "passages": 4,
    "passage_tokens": 120,
    "matched_groups": 4,
}


@pytest.fixture(scope="session")
def once(tmp_path_factory):
    """What `make` returns, made by whichever of the side-by-side test processes asks first."""
    base = tmp_path_factory.getbasetemp()

    def get(name, make):
        path = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / f"{name}.pickle"
        with FileLock(f"{path}.lock"):
            if not path.exists():
                path.write_bytes(pickle.dumps(make()))
        return pickle.loads(path.read_bytes())

    return get


@pytest.fixture(scope="session")
def analysed_files(toy_text):
    """The real pipeline's tables, by file name, without a report."""

    def run(model, text=toy_text / "story-00.txt", **settings):
        return dict(analyze(model, text, **SMALL | settings).tables)

    return run


@pytest.fixture(scope="session")
def wired_model(make_model):
    """Units of many timescales, and a dense core planted among CORE."""
    model = make_model(widths=(8, 40))
    top = model.network.cells[1].rnn
    with torch.no_grad():
        model.network.embedding.weight.mul_(15)
        model.network.decoder.weight.mul_(20)
        top.bias_hh_l0[40:80] = torch.linspace(-1, 4, 40)
        top.weight_hh_l0.mul_(0.1)
        for source in CORE:
            top.weight_hh_l0[[target for target in CORE if target != source], source] = 0.5
    return model


@pytest.fixture(scope="session")
def mapped(once, analysed_files, wired_model):
    """The tables of one checkpoint with controllers, an ablation and three conditions."""
    return once(
        "mapped", lambda: analysed_files(wired_model, z=2.5, conditions=["sentence", "shuffled"])
    )


@pytest.fixture(scope="session")
def series(once, analysed_files, trained_run, wired_model):
    """The tables of a whole run: over training, probed again, and against another model."""
    settings = {"compare": wired_model, "passages": 0, "untrained": False}
    return once("series", lambda: analysed_files(trained_run, None, **settings))


@pytest.fixture(scope="session")
def needed(once, analysed_files, tmp_path_factory):
    """The tables of a series in which, from step 10, one unit carries the subject's number."""

    def make():
        folder = tmp_path_factory.mktemp("needed")
        for step, carriers in ((0, ()), (10, (by_hand.NUMBER_UNIT,))):
            save(by_hand.build(carriers=carriers, step=step), folder / f"step-{step:06}.ckpt")
        words = np.random.default_rng(0).choice(by_hand.WORDS[2:], (14, 45))
        (folder / "text.txt").write_text("\n".join(f"The {' '.join(row)}." for row in words))
        settings = {"condition": "position", "passages": 0, "untrained": False, "resamples": 0}
        settings |= {"function": ["effects"], "effect_pairs": 80, "probes": {"enabled": False}}
        return analysed_files(folder, folder / "text.txt", **settings)

    return once("needed", make)


@pytest.fixture(scope="session")
def training(trained_run):
    return read_tables(trained_run)


@pytest.fixture(scope="session")
def awkward_tokens():
    return ["<unk>", "</script>", "<img src=x onerror=alert(1)>", "$", "=", "@-@", "null", "時間"]


@pytest.fixture(scope="session")
def mapped_folder(once, mapped, awkward_tokens, tmp_path_factory):
    """`mapped` with its report, and with a passage that opens with awkward tokens."""

    def make():
        folder, tables = tmp_path_factory.mktemp("mapped"), copy.deepcopy(mapped)
        tables["activation_tokens.jsonl"][0][: len(awkward_tokens)] = awkward_tokens
        write_tables(folder, tables)
        return write_report(folder).parent

    return once("mapped_folder", make)


@pytest.fixture
def made_up():
    """Tables of a training run, from {(metric, layer, group, control): {step: value}}."""

    def make(curves, **summary):
        rows = [
            rows_table([Row(key[0], value, *key[1:])], step, 10 * step)
            for key, curve in curves.items()
            for step, value in curve.items()
        ]
        metrics = pd.concat(rows or [rows_table([], 0, 0)], ignore_index=True)
        depth = 1 + max([0, *metrics["layer"].dropna()])
        summary = {"kind": "training", "widths": [8] * depth, **summary}
        return {"metrics.csv": metrics, "summary.json": summary}

    return make


@pytest.fixture(scope="session")
def prose():
    """What a page says, without its scripts, pictures and settings."""

    def read(page):
        html = page.read_text("utf-8").split('<section id="repeat"')[0].split("</head>")[1]
        html = re.sub(r'<section id="explorer".*?</section>', "", html, flags=re.S)
        return " ".join(re.sub(r"<[^>]*>", " ", html).split())

    return read


@pytest.fixture(scope="session")
def legible():
    """Checks that no panel is empty or unlabelled, and that no label is cut or covered."""

    def check(figures):
        for name, figure in figures.items():
            with house_style():
                renderer = FigureCanvasAgg(figure).get_renderer()
                boxes = [part.get_tightbbox(renderer) for part in [*figure.axes, *figure.legends]]
            for ax in figure.axes:
                assert ax.has_data() and (ax.get_ylabel() or not ax.axison), name
            for box in boxes:
                assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max), name
            assert not any(a.overlaps(b) for a, b in combinations(boxes, 2)), name

    return check
