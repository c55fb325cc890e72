import numpy as np
import pytest
import torch

import lm_dynamics
from lm_dynamics import Results, Stage, analyze
from lm_dynamics.analyses import ANALYSES
from lm_dynamics.analyses.directions import search
from lm_dynamics.core.errors import LMDynamicsError
from lm_dynamics.pipeline.choosing import choose_stages
from lm_dynamics.pipeline.stages import run_stages
from tests.analyses.directions.conftest import KEPT, LITTLE, ROTATED
from tests.conftest import findings
from tests.models.test_heads import SHAPES

ALONE = {"enabled": False, "function": [], **LITTLE, "direction_passages": 0}


@pytest.fixture(scope="module")
def run(make_job, toy_documents, small):
    """The job and the tables of this stage alone."""

    def alone(model, documents=toy_documents[:2], **settings):
        job = make_job(model, documents, small(**ALONE | settings))
        return job, run_stages(choose_stages(job, ANALYSES), job)

    return alone


@pytest.fixture
def few_draws(monkeypatch):
    monkeypatch.setattr("lm_dynamics.analyses.directions.holding.VERDICT_GROUPS", 2)


def test_a_memory_along_a_rotated_direction_is_found_there_and_in_no_dimension(planted):
    rows, arrays = planted["directions.csv"], planted["directions.npz"]
    write = arrays["writes_0"][0]
    assert abs(write @ ROTATED.numpy()) / np.linalg.norm(write) > 0.95
    true_area = np.mean(KEPT ** np.arange(1, 26))
    assert rows.area[0] > 0.8 * true_area and rows.second_text_area[0] > 0.8 * true_area
    assert max(rows.area[1:].max(), planted["units.csv"].area.max()) < rows.area[0] / 3
    assert rows.learned.tolist() == [True, False, False, False]
    assert -1 / np.polyfit(range(8, 33), np.log(arrays["slow_window_0"][0, 8:]), 1)[0] == (
        pytest.approx(-1 / np.log(KEPT), rel=0.1)
    )


def test_the_planted_direction_tracks_the_topic_and_holding_it_hurts(planted):
    costs = planted["direction_costs.csv"]
    assert costs["rank"][0] == 1 and costs.draws[0] == 99 and costs.cost[0] > 0.2
    assert costs.verdict[0] == "hurts more than random groups" != costs.verdict[1]
    # One topic's words are the longer ones.
    lengths = planted["direction_features.csv"].query("feature == 'word_length'")
    assert lengths.set_index("direction").score.idxmax() == 0
    assert len(planted["direction_passages.jsonl"]) == 4 * 6


def test_areas_are_those_of_a_plain_reading_of_trials_that_were_not_fitted(
    run, lively, read_slowly, monkeypatch
):
    monkeypatch.setattr(search, "_INTACT_VALUES", 2000)  # so that there are several readings
    monkeypatch.setattr(search, "_MOMENT_VALUES", 1)
    job, tables = run(model := lively(), trials=10, random_contexts=2, warmup=0)

    def differences(trials):
        """Of the top layer: (pairs, positions, width)."""

        def read(context, trial):
            return read_slowly(model, model.vocabulary.decode(context + trial.shared))[0][1][-35:]

        return np.array(
            [read(t.context, t) - read(c, t) for t in trials for c in t.random_contexts]
        )

    def areas(x):
        return np.abs(x[:, 10:]).mean((0, 1)) / np.abs(x[:, :10]).mean((0, 1))

    fitted, held_out = differences(job.trials[::2]), differences(job.trials[1::2])
    size = np.sqrt((fitted[:, :10] ** 2).mean((0, 1)))
    b, s = (np.einsum("tpi,tpj", x, x) / x[..., 0].size for x in np.split(fitted / size, [10], 1))
    values, vectors = np.linalg.eig(np.linalg.solve(0.95 * b + 0.05 * np.eye(8), s))
    ends = vectors[:, np.argsort(-values)[[0, 1, -2, -1]]] / size[:, None]
    rows = tables["directions.csv"].query("layer == 1")
    assert rows.area.to_numpy() == pytest.approx(areas(held_out @ ends), rel=1e-3)
    slowest = np.argsort(-areas(fitted))[:2]
    assert tables["directions.npz"]["dimensions_1"].tolist() == slowest.tolist()
    groups = tables["direction_groups.csv"].query("layer == 1").set_index("group")
    assert groups.area["dimension"] == pytest.approx(areas(held_out)[slowest].mean(), rel=1e-3)


@torch.no_grad()
def lstm_reading(model, ids, first, change):
    """Layer 0's cell goes through `change` from the token before `first` on."""
    cells, logits = [cell.rnn for cell in model.network.cells], []
    states = [(torch.zeros(1, 8),) * 2] * 2
    seen = []
    for time, token in enumerate(ids):
        x, (hidden, cell) = cells[0](model.network.embedding.weight[[token]], states[0])
        seen.append(cell[0])
        states[0] = hidden, change(cell) if time >= first - 1 else cell
        x, states[1] = cells[1](x, states[1])
        logits.append(model.network.decoder(x)[0])
    return torch.stack(seen), torch.stack(logits)


@torch.no_grad()
def transformer_reading(model, ids, first, change):
    """Block 0's output goes through `change` from the token `first` on."""
    plain, seen = model.network.model, []

    def hook(_module, _inputs, x):
        seen.append(x[0])
        return torch.cat([x[0, :first], change(x[0, first:])])[None]

    with plain.transformer.h[0].register_forward_hook(hook):
        logits = plain(torch.tensor([ids])).logits[0]
    return seen[0], logits


@pytest.mark.usefixtures("few_draws")
@pytest.mark.parametrize("reading", [lstm_reading, transformer_reading])
def test_holding_is_a_plain_hook_that_changes_no_other_directions_coordinate(
    reading, run, lively, make_hf
):
    model = lively() if reading is lstm_reading else lm_dynamics.load(*make_hf())
    settings = {"layer": 0, "warmup": 6, "trials": 10}
    job, tables = run(model, directions=2, direction_passages=2, **settings)
    basis = torch.from_numpy(
        run(model, directions=99, **settings)[1]["directions.npz"]["vectors_0"]
    )
    text, first = job.material.text, len(job.material.text.warmup)
    rows = [[*text.warmup, *row] for row in text.passages(2, 128, "passages for directions")]
    mean = torch.cat([reading(model, row, first, lambda x: x)[0][first:] for row in rows]).mean(0)

    def held(x):
        coordinates = x @ basis.T
        coordinates[:, :2] = basis[:2] @ mean
        return torch.linalg.solve(basis.double(), coordinates.T.double()).T.float()

    def loss(row, change):
        logits = reading(model, row, first, change)[1][first:-1]
        return torch.nn.functional.cross_entropy(logits, torch.tensor(row[first + 1 :])).item()

    expected = np.mean([loss(row, held) - loss(row, lambda x: x) for row in rows])
    assert abs(expected) > 1e-4
    assert tables["direction_costs.csv"].cost.iloc[-1] == pytest.approx(expected, abs=1e-5)


SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
SCAN = {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 16}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("warmup", [0, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", ["lstm", "llama", "mamba2"])
def test_an_untrained_model_has_no_learned_direction_and_no_clear_finding(
    kind, warmup, seed, run, make_model, make_hf
):
    if kind == "lstm":
        model = make_model(seed=seed)
    else:
        shape = {"initializer_range": 0.02} | (SCAN if kind == "mamba2" else {})
        model = lm_dynamics.load(*make_hf(kind, seed, **shape))
    tables = run(model, warmup=warmup, trials=12)[1]
    assert len(tables["directions.csv"]) == 8 and not tables["directions.csv"].learned.any()
    said = findings(tables, "directions").values()
    assert said and not any(finding.clear for finding in said)


@pytest.mark.slow
def test_a_narrow_model_must_beat_every_one_of_several_untrained_ones(run, plant, monkeypatch):
    job, tables = run(model := plant([30.0] * 32), trials=10)
    assert tables["directions.csv"].learned[0]
    first, fresh = job.plan.untrained_seed(model), model.network.untrained
    monkeypatch.setattr(
        model.network, "untrained", lambda seed: fresh(seed) if seed == first else model.network
    )
    assert not run(model, trials=10)[1]["directions.csv"].learned.any()


def test_constant_dimensions_and_layers_are_left_out(run, lively):
    model = lively(widths=(8, 8))
    with torch.no_grad():
        for weights in model.network.cells[0].rnn.parameters():
            weights.view(4, 8, -1)[:, 3:] = 0
        model.network.cells[1].rnn.weight_ih_l0.zero_()
    tables = run(model, direction_passages=2, function=["features"])[1]
    rows, notes = tables["directions.csv"], " ".join(tables["summary.json"]["notes"])
    assert rows.kind.tolist() == ["slow", "slow", "fast"] and set(rows.layer) == {0}
    assert rows.area.notna().all() and not tables["directions.npz"]["vectors_0"][:, 3:].any()
    assert "Layer 1 has no directions" in notes and "No direction was held" in notes
    assert list(findings(tables, "directions")) == ["learned_directions"]


def test_a_model_in_which_nothing_differs_gives_an_empty_table(run, make_model):
    model = make_model()
    model.network.embedding.weight.data.zero_()
    tables = run(model, function=["features"])[1]
    assert tables["directions.csv"].empty and not findings(tables, "directions")


def test_too_few_trials_for_the_width_are_noted_with_the_cure(run, lively):
    tables = run(lively(widths=(200,)), trials=10, random_contexts=1)[1]
    assert tables["directions.csv"].area.between(0, 1).all()
    assert any("analysis.trials" in note for note in tables["summary.json"]["notes"])


def test_without_windows_no_direction_is_called_learned(run, plant, monkeypatch):
    monkeypatch.setattr("lm_dynamics.analyses.directions.stage.draw_swaps", lambda *_: None)
    tables = run(plant([30.0] * 8))[1]
    rows = tables["directions.csv"]
    assert rows.area[0] > 3 * rows.untrained_area[0] and not rows.learned.any()
    assert any("window" in note for note in tables["summary.json"]["notes"])
    assert Results(tables).figures()["direction_curves"]


@pytest.mark.usefixtures("few_draws")
@pytest.mark.parametrize(
    ("level", "site"), [pytest.param("char", "hidden", marks=pytest.mark.slow), ("subword", "head")]
)
def test_any_level_and_site_has_directions(level, site, run, lively, make_hf):
    model = lively(level=level) if level == "char" else lm_dynamics.load(*make_hf())
    tables = run(model, site=site, trials=10, directions=1, direction_passages=2)[1]
    assert tables["directions.csv"].area.notna().sum() == 4
    assert tables["direction_costs.csv"].cost.abs().min() > 0


def test_directions_that_cannot_be_held_are_kept_with_a_note(run, make_hf):
    model = lm_dynamics.load(*make_hf("falcon_h1", num_hidden_layers=1, **SHAPES["falcon_h1"]))
    settings = {"trials": 10, "warmup": 6, "window_passages": 16, "window_before": 8}
    job, tables = run(model, site="head", directions=1, direction_passages=2, **settings)
    assert tables["directions.csv"].area.notna().sum() == 2 and "direction_costs.csv" not in tables
    assert "analysis.site=block" in job.plan.notes[-1]


def test_the_default_analysis_looks_for_none(analyse, make_model):
    assert "directions.csv" not in analyse(make_model())


class Failing(Stage):
    def run(self, job):
        if type(self).fails:
            raise RuntimeError
        return {}


@pytest.mark.usefixtures("no_report", "few_draws")
def test_the_vectors_outlast_a_resume_and_need_no_pickle(lively, toy_text, tmp_path, monkeypatch):
    arguments = lively(), toy_text / "story-00.txt"
    settings = ALONE | {"trials": 10, "direction_passages": 2, "custom_stages": [Failing()]}
    monkeypatch.setattr(Failing, "fails", True, raising=False)
    with pytest.raises(LMDynamicsError):
        analyze(*arguments, tmp_path, **settings)
    Failing.fails = False
    whole = analyze(*arguments, **settings)
    monkeypatch.delattr("lm_dynamics.analyses.directions.stage.search")
    analyze(*arguments, tmp_path, resume=True, **settings)
    stored = Results.read(tmp_path)
    assert stored.directions.area.tolist() == whole.directions.area.tolist()
    assert stored.direction_costs.cost.tolist() == whole.direction_costs.cost.tolist()
    with np.load(tmp_path / "directions.npz", allow_pickle=False) as file:
        for name, array in whole["directions.npz"].items():
            np.testing.assert_array_equal(file[name], array)
            np.testing.assert_array_equal(stored["directions.npz"][name], array)


@pytest.mark.slow
def test_pythia_14m_has_the_areas_of_an_independent_trial(shared_data):
    settings = {"enabled": False, "function": [], "direction_passages": 0, "random_contexts": 10}
    text = shared_data / "anna_karenina.txt"
    results = analyze("hf:EleutherAI/pythia-14m", text, preset="directions", **settings)
    areas = results.direction_groups.query("layer == 5").set_index("group").area.to_dict()
    expected = {"slow": 0.63, "fast": 0.08, "dimension": 0.36, "untrained": 0.30}
    assert areas == pytest.approx(expected, abs=0.035)
    assert results.directions.query("layer == 5 and kind == 'slow'").learned.sum() >= 3
