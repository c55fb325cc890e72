from itertools import product

import pandas as pd
import pytest

from lm_dynamics import Results
from lm_dynamics.core.errors import StorageError
from lm_dynamics.core.outputs import METRICS
from lm_dynamics.core.sections import answers
from lm_dynamics.core.tables import write_tables
from lm_dynamics.study.comparison import read_comparison
from lm_dynamics.study.page import compared_contents, incomparable, write_comparison
from tests.conftest import ROOT
from tests.study.conftest import analysis_tables, whole

STORED = ROOT / "tests" / "release" / "v2"


@pytest.fixture
def run(tmp_path):
    def write(name, seed=0, cell="lstm", losses=((10, 5), (20, 4)), hidden_size=8, **summary):
        config = {
            "seed": seed,
            "out": name,
            "optimizer": {"lr": 20 if cell == "lstm" else 5},
            "model": {"cell": cell, "hidden_size": hidden_size},
        }
        rows = pd.DataFrame(losses, columns=["step", "value"])
        tables = whole(METRICS, rows.assign(metric="train_loss", group="", control=""))
        tables["summary.json"] = {"kind": "training", **summary}
        write_tables(tmp_path / name, tables | {"config.yaml": config})
        return tmp_path / name

    return write


@pytest.fixture
def analysis(tmp_path):
    series = Results.read(STORED / "function_analysis").tables

    def write(name, checkpoint, **summary):
        kept = ("units.csv", "layers.csv", "curves.npz", "over_training_layers.csv")
        summary = dict.fromkeys(["context", "features", "pairs", "effects", "ablation"]) | summary
        tables = {name: series[name] for name in kept} | {
            "summary.json": series["summary.json"] | summary,
            "config.yaml": series["config.yaml"] | {"checkpoint": checkpoint},
        }
        write_tables(tmp_path / name, tables)
        return tmp_path / name

    return write


def members(folders):
    return {pool.label: list(pool.runs) for pool in read_comparison(folders).pools}


def test_seeds_are_pooled_and_the_rest_labelled_by_what_differs(run):
    folders = [run("a", 1), run("b", 2), run("c", 1, "gru")]
    assert members(folders) == {"LSTM (2 runs)": ["a", "b"], "GRU": ["c"]}
    wider = run("d", 1, hidden_size=9)
    assert list(members([run("e", 1, hidden_size=8), wider, folders[2]])) == [
        *("LSTM with model.hidden_size=8", "LSTM with model.hidden_size=9", "GRU")
    ]


def test_a_folder_named_twice_counts_once_and_like_names_stay_apart(run):
    first, second = run("x/run", 1), run("y/run", 2)
    assert members([first, first / ".." / "run", second]) == {"LSTM (2 runs)": ["x/run", "y/run"]}


def test_runs_of_a_users_own_loop_are_never_pooled(run):
    folders = [run("a"), run("b")]
    for folder in folders:
        write_tables(folder, {"config.yaml": {"data": {"path": "text"}}})
    assert list(members(folders).values()) == [["a"], ["b"]]


def plot_of(folders, name):
    """That figure's table, and the figure."""
    contents = compared_contents(read_comparison(folders))
    (plot,) = (each for each in contents.plots if each.name == name)
    return (rows := plot.table(contents.subject)), plot.draw(rows, contents.labels)


def test_a_pool_is_its_mean_with_its_range_as_a_band(run):
    folders = [run(f"r{n}", n, losses=[(10, 5), (20, v)]) for n, v in enumerate([1, 2, 6])]
    rows, figure = plot_of(folders, "compared_learning")
    assert rows[["x", "mean", "low", "high"]].to_numpy().tolist() == [[10, 5, 5, 5], [20, 3, 1, 6]]
    (ax,) = figure.axes
    assert list(ax.lines[0].get_ydata()) == [5, 3]
    assert {y for x, y in ax.collections[0].get_paths()[0].vertices if x == 20} == {1, 6}


def test_a_step_that_one_seed_lacks_is_left_out(run):
    folders = [run("a", 0, losses=[(0, 1), (7, 9), (10, 3)]), run("b", 1, losses=[(0, 3), (10, 5)])]
    rows, _ = plot_of(folders, "compared_learning")
    assert rows.set_index("x")["mean"].to_dict() == {0: 2, 10: 4}


def test_a_model_keeps_its_colour_where_another_has_no_curve(run):
    def colour(first):
        return (
            plot_of([first, run("c", cell="gru")], "compared_learning")[1]
            .axes[0]
            .lines[-1]
            .get_color()
        )

    assert colour(run("a")) == colour(run("b", losses=[]))


def test_analyses_are_pooled_only_if_their_models_differ_only_in_seed(analysis):
    def trained(seed, corpus="news"):
        return {"trained_with": {"seed": seed, "data": {"path": corpus}}}

    folders = [
        analysis("a", "one/checkpoints/best.ckpt", **trained(1)),
        analysis("b", "two/checkpoints/best.ckpt", **trained(2)),
        analysis("early", "two/checkpoints/step-000005.ckpt", **trained(2)),
        analysis("novels", "three/checkpoints/best.ckpt", **trained(1, "novels")),
        analysis("theirs", "x/model.pt", trained_with=None),
        analysis("others", "y/model.pt", trained_with=None),
    ]
    assert list(members(folders).values()) == [
        ["a", "b"],
        ["early"],
        ["novels"],
        ["theirs"],
        ["others"],
    ]


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"probes": {"fingerprint": "other"}}, "different probe text"),
        ({"trials": {"count": 10, "fingerprint": "other"}}, "different trials"),
        ({"connectivity": analysis_tables(0, z=7)["summary.json"]["connectivity"]}, "different z"),
    ],
)
def test_a_different_ruler_is_warned_of(analysis, change, warning):
    def warnings(*folders):
        return list(incomparable(read_comparison(folders)))

    wiring = analysis_tables(0)["summary.json"]["connectivity"]
    first, second = (analysis(name, "model.pt", connectivity=wiring) for name in "ab")
    assert warnings(first, second) == []
    (text,) = warnings(first, analysis("c", "model.pt", **change))
    assert warning in text
    assert "(a | c)" in text


def test_the_page_compares_runs_and_analyses_together(run, analysis, tmp_path, prose):
    folders = [
        run("a", 1, valid_perplexity=110),
        run("b", 2, valid_perplexity=130),
        run("e", 3, status="interrupted"),
        run("c", 1, "gru", valid_perplexity=150),
        analysis("d", "model.pt"),
    ]
    text = prose(write_comparison(folders, tmp_path / "out"))
    findings = pd.read_csv(tmp_path / "out" / "findings.csv").set_index("measure")
    pooled = findings.loc["valid_perplexity"].iloc[0]
    assert (pooled["value"], pooled["sample"]) == (120, 2)
    assert "120 (110 to 130)" in pooled["sentence"] and pooled["sentence"] in text
    assert "optimizer.lr" in findings["sentence"]["other_differences"]
    assert findings["analysis"].to_dict() == {
        "valid_perplexity": "training",
        "measures_that_gain": "timeline",
        "share_long": "timescales",
        "other_differences": "comparison",
    }
    assert "optimizer.lr 20 20 5" in text
    assert "e: not finished (interrupted)" in text
    figures = {"compared_learning", "compared_timescales", "compared_over_training"}
    figures |= {"compared_timeline", "compared_measures"}
    for suffix in ("pdf", "csv"):
        assert {path.stem for path in tmp_path.glob(f"out/figures/*.{suffix}")} == figures


def test_the_page_opens_with_each_models_numbers_and_then_with_what_else_differs(run, analysis):
    folders = [run(cell, 0, cell, valid_perplexity=99) for cell in ("lstm", "gru")]
    contents = compared_contents(read_comparison([*folders, analysis("d", "model.pt")]))
    opening = [[each.measure for each in answer] for answer in answers(contents.findings).values()]
    predicting = ["best_predictor", "valid_perplexity", "valid_perplexity"]
    assert opening[1:] == [predicting, ["share_long"], ["other_differences"]]


@pytest.mark.parametrize(
    ("plot", "metrics", "groups", "control"),
    [
        (
            "compared_concentration",
            ["gradient_frequency_correlation", "gradient_concentration"],
            ["all", "open", "closed"],
            "decoder_row",
        ),
        (
            "compared_similarity",
            ["fixed_rank_cca", "svcca"],
            ["pos", "next_pos", "topic"],
            "untrained",
        ),
    ],
    ids=["concentration", "similarity"],
)
def test_real_probes_are_compared(trained_run, plot, metrics, groups, control):
    top = (
        Results.read(trained_run)
        .metrics.query("layer == 1")
        .groupby(["metric", "group", "control"])
    )
    rows, figure = plot_of([trained_run], plot)
    curves = [
        top.get_group(key)["value"].tolist() for key in product(metrics, groups, ("", control))
    ]
    assert rows["mean"].tolist() == [value for curve in curves for value in curve]
    assert [list(line.get_ydata()) for ax in figure.axes for line in ax.lines[:2]] == curves


def test_a_comparison_never_replaces_a_runs_report(run):
    with pytest.raises(StorageError, match="holds a run"):
        write_comparison([run("a"), run("b")], run("c"))
