from itertools import product

import pandas as pd
import pytest

from lm_dynamics.core.errors import StorageError
from lm_dynamics.core.tables import write_tables
from lm_dynamics.study import compared
from lm_dynamics.study.compared import pooled
from lm_dynamics.study.comparison import read_comparison
from lm_dynamics.study.page import write_comparison


@pytest.fixture
def run(made_up, tmp_path):
    def write(name, seed=0, cell="lstm", loss=4.0, **summary):
        config = {
            "seed": seed,
            "out": name,
            "optimizer": {"lr": 20 if cell == "lstm" else 5},
            "model": {"cell": cell},
        }
        tables = made_up({("train_loss",): {10: 5.0, 20: loss}}, **summary)
        write_tables(tmp_path / name, tables | {"config.yaml": config})
        return tmp_path / name

    return write


@pytest.fixture
def analysis(series, tmp_path):
    def write(name, checkpoint, **summary):
        kept = ("units.csv", "layers.csv", "curves.npz", "over_training_layers.csv")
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
    assert members(folders) == {"model.cell=lstm (2 runs)": ["a", "b"], "model.cell=gru": ["c"]}


def test_a_folder_named_twice_counts_once_and_like_names_stay_apart(run):
    first, second = run("x/run", 1), run("y/run", 2)
    assert members([first, first / ".." / "run", second]) == {"2 runs": ["x/run", "y/run"]}


def test_runs_of_a_users_own_loop_are_never_pooled(run):
    folders = [run("a"), run("b")]
    for folder in folders:
        write_tables(folder, {"config.yaml": {"data": {"path": "text"}}})
    assert list(members(folders).values()) == [["a"], ["b"]]


def test_a_pool_is_its_mean_with_its_range_as_a_band(run):
    comparison = read_comparison([run(f"r{n}", n, loss=v) for n, v in enumerate([1.0, 2.0, 6.0])])
    (ax,) = compared.compared_learning.draw(comparison).axes
    assert list(ax.lines[0].get_ydata()) == [5, 3]
    assert {y for x, y in ax.collections[0].get_paths()[0].vertices if x == 20} == {1, 6}


def test_a_step_that_one_seed_lacks_is_left_out():
    curves = [pd.Series({0: 1.0, 7: 9.0, 10: 3.0}), pd.Series({0: 3.0, 10: 5.0})]
    assert pooled(curves)["mean"].to_dict() == {0: 2, 10: 4}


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
        ({"trials": {"fingerprint": "other"}}, "different trials"),
        ({"z": 7}, "different z"),
    ],
)
def test_a_different_ruler_is_warned_of(analysis, change, warning):
    def warnings(*folders):
        return [text for text in read_comparison(folders).warnings() if "comparable" in text]

    first = analysis("a", "model.pt")
    assert warnings(first, analysis("b", "model.pt")) == []
    (found,) = warnings(first, analysis("c", "model.pt", **change))
    assert warning in found
    assert "(a | c)" in found


def test_the_page_compares_runs_and_analyses_together(run, analysis, tmp_path, prose):
    folders = [
        run("a", 1, valid_perplexity=110),
        run("b", 2, valid_perplexity=130),
        run("e", 3, status="interrupted"),
        run("c", 1, "gru", valid_perplexity=150),
        analysis("d", "model.pt"),
    ]
    text = prose(write_comparison(folders, tmp_path / "out"))
    assert "For model.cell=lstm (2 runs), validation perplexity is 120 (110 to 130)." in text
    assert "optimizer.lr 20 20 5" in text
    assert (
        "The runs are labelled by model.cell and status, but also differ in optimizer.lr." in text
    )
    assert "e: not finished (interrupted)" in text
    assert {path.stem for path in (tmp_path / "out" / "figures").glob("*.pdf")} == {
        *("compared_learning", "compared_timescales", "compared_over_training")
    }


@pytest.mark.parametrize(
    ("plot", "metrics", "groups", "control"),
    [
        (
            compared.compared_concentration,
            ["gradient_frequency_correlation", "gradient_concentration"],
            ["all", "open", "closed"],
            "decoder_row",
        ),
        (
            compared.compared_similarity,
            ["fixed_rank_cca", "svcca"],
            ["pos", "next_pos", "topic"],
            "untrained",
        ),
    ],
    ids=["concentration", "similarity"],
)
def test_real_probes_are_compared(trained_run, training, plot, metrics, groups, control):
    top = training["metrics.csv"].query("layer == 1").groupby(["metric", "group", "control"])
    axes = plot.draw(read_comparison([trained_run])).axes
    for ax, panel in zip(axes, product(metrics, groups), strict=True):
        expected = [top.get_group((*panel, each))["value"].tolist() for each in ("", control)]
        assert [list(line.get_ydata()) for line in ax.lines[:2]] == expected


def test_a_comparison_never_replaces_a_runs_report(run):
    with pytest.raises(StorageError, match="holds a run"):
        write_comparison([run("a"), run("b")], run("c"))
