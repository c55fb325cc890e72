"""Several folders together: which are seeds of one model, and what tells the models apart."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from lm_dynamics.analyses import ANALYSES
from lm_dynamics.core.results import Tables
from lm_dynamics.core.tables import Files, read_tables
from lm_dynamics.pipeline.analysis import tables_of
from lm_dynamics.pipeline.probes.summary import ProbeSummary
from lm_dynamics.report.pools import Comparison, Pool, runs_of
from lm_dynamics.report.privacy import without_paths
from lm_dynamics.study import STUDY
from lm_dynamics.study.methods import used_settings
from lm_dynamics.study.tables import STATISTICS
from lm_dynamics.study.verdicts import GATES, judge, run_statistics

Labels = Mapping[Path, str]
"""By folder, the name of its model, in place of the settings that tell it apart."""
KINDS = {"training": "runs", "analysis": "analyses"}
"""The kinds of folder, each with its plural in sentences."""
_IN_BOTH = ("data.", "probes.", "load.", "vocab")
# A preset changes many settings at once, so labels prefer these few.
_PREFERRED = ("model.cell", "model.level", "optimizer.name", "model.hidden_size", "checkpoint")


def read_comparison(folders: Sequence[Path], labels: Labels | None = None) -> Comparison:
    unique = {folder.resolve(): folder for folder in folders}
    names = _short_names(list(unique))
    declared = tables_of([*ANALYSES, STUDY])
    stored = without_paths([read_tables(each.expanduser(), declared) for each in unique.values()])
    runs = {names[p]: Tables(tables, unique[p]) for p, tables in zip(unique, stored, strict=True)}
    labelled = {names[folder.resolve()]: label for folder, label in (labels or {}).items()}
    return Comparison(_pools(runs, labelled))


def _differing(settings: Sequence[dict[str, str]]) -> list[str]:
    """The settings that are not the same in all, with the preferred ones first."""
    keys = dict.fromkeys(key for one in settings for key in one)
    ordered = dict.fromkeys([*_PREFERRED, *keys])
    return [key for key in ordered if len({one.get(key) for one in settings}) > 1]


def conflicting(settings: list[dict[str, str]]) -> list[str]:
    """Those that have two values, and are not merely unknown for someone else's model."""
    return [key for key in _differing(settings) if len({s[key] for s in settings if key in s}) > 1]


def _pools(runs: dict[str, Tables], labelled: dict[str, str]) -> list[Pool]:
    settings = {name: _settings(run, name) for name, run in runs.items()}
    # Two of a user's loops with one seed must differ in something that they did not record.
    loops = {
        n: tuple(sorted(one.items())) for n, one in settings.items() if "loop" in runs[n].config
    }
    for names in grouped(loops):
        if len({_seed(runs[name]) for name in names}) < len(names):
            settings |= {name: settings[name] | {"folder": name} for name in names}
    members = grouped({n: (runs[n].kind, *sorted(one.items())) for n, one in settings.items()})
    members.sort(key=lambda names: list(KINDS).index(runs[names[0]].kind))
    firsts = [names[0] for names in members]
    labels = {name: runs[name].model_name for name in firsts}
    # A run and its analysis get one name, so models are first told apart by their training alone.
    trained = {name: used_settings(runs[name])[0].keys() for name in firsts}
    for by_kind in (False, True):
        for alike in grouped({n: (labels[n], by_kind and runs[n].kind) for n in firsts}):
            own = [
                {k: v for k, v in settings[n].items() if by_kind or k in trained[n]} for n in alike
            ]
            keys = _enough_to_tell_apart(own)
            for name, one in zip(alike, own, strict=True):
                if said := [f"{key}={one[key]}" for key in keys if key in one]:
                    joint = " with " if labels[name] == runs[name].model_name else " and "
                    labels[name] += joint + " and ".join(said)
    return [
        Pool(
            runs[first].kind,
            labelled.get(first, labels[first] + f" ({len(names)} runs)" * (len(names) > 1)),
            settings[first],
            {name: runs[name] for name in names},
        )
        for first, names in zip(firsts, members, strict=True)
    ]


def _settings(run: Tables, name: str) -> dict[str, str]:
    """Everything that a folder's numbers depend on, but the seed."""
    if "seed" not in run.config:
        return {"folder": name}  # nothing shows that it is a seed of another
    trained, analysed = used_settings(run)
    # Both commands have data.* and probes.* settings, and neither may hide the other's.
    own = {k + " (analysis)" * k.startswith(_IN_BOTH): v for k, v in analysed.items()}
    settings = {k: str(v) for k, v in (trained | own).items() if k != "seed"}
    if run.kind == "analysis":
        source = PurePath(str(run.config.get("checkpoint") or name))
        # If its training is known, only the checkpoint's name within its run matters.
        within_run = source.name if source.suffix == ".ckpt" else "all"
        settings["checkpoint"] = within_run if "seed" in trained else str(source)
    elif not run.training_finished:  # it would cut short the curve of the finished seeds
        settings["status"] = str(run.about.status)
    if data_hash := run.about.data_hash:  # one path may have held different texts
        settings["data_hash"] = data_hash
    return settings


def _enough_to_tell_apart(settings: list[dict[str, str]]) -> list[str]:
    """A few of the differing settings, whose values tell all of `settings` apart."""

    def distinct(keys: list[str]) -> int:
        return len({tuple(one.get(key) for key in keys) for one in settings})

    chosen: list[str] = []
    for key in _differing(settings):
        if distinct([*chosen, key]) > distinct(chosen):
            chosen.append(key)
    return chosen


def grouped(values: dict[str, Any]) -> list[list[str]]:
    """The names, grouped by their value. Those that have none are left out."""
    groups: dict[Any, list[str]] = {}
    for name, value in values.items():
        if value is not None:
            groups.setdefault(value, []).append(name)
    return list(groups.values())


def _short_names(paths: list[Path]) -> dict[Path, str]:
    """As few trailing parts of the paths as tell them apart."""
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return {path: str(PurePath(*path.parts[1:][-depth:])) for path in paths}


def claim_tables(comparison: Comparison) -> Files:
    """The tables of verdicts, and statistics.csv, from which they follow."""
    trained = runs_of(comparison.of("training"))
    probed = {run.about.run_id for run in trained if run.record(ProbeSummary)}
    tables = []
    for pool in comparison.pools:
        for folder, run in _one_for_each_seed(pool):
            table = run_statistics(run).assign(model=pool.label, folder=folder, seed=_seed(run))
            if pool.kind == "analysis" and probed:
                again = table["part"].str.startswith("S")
                table.loc[again, "model"] += " (probed afterwards)"
                table = table[~again] if run.about.training_run_id in probed else table
            tables.append(table)
    statistics = pd.concat(tables, ignore_index=True)
    # A run and its analysis may share a label. They then repeat some parts, and some gates unless
    # the run's last weights are not those that were analysed.
    is_gate, same = statistics["part"].isin(list(GATES)), ["model", "part", "item", "seed"]
    repeated = statistics.duplicated([*same, "value"]) | (~is_gate & statistics.duplicated(same))
    statistics.loc[is_gate & statistics.duplicated(same), "model"] += " (as analysed)"
    statistics = STATISTICS.conform(statistics[~repeated].drop(columns="seed"))
    return judge(statistics, _lstm_of(comparison)) | {STATISTICS.file: statistics}


def _seed(run: Tables) -> int | None:
    """Of a pretrained transformer or state-space model, its analysis's seed counts."""
    return run.training_config.get("seed", None if run.is_recurrent else run.config.get("seed"))


def _one_for_each_seed(pool: Pool) -> list[tuple[str, Tables]]:
    """A model that was analysed twice counts once, and an unfinished one does not count."""
    finished = [(folder, run) for folder, run in pool.runs.items() if run.training_finished]
    by_seed = {_seed(run): (folder, run) for folder, run in finished}
    return list(by_seed.values()) or list(pool.runs.items())[:1]


def _lstm_of(comparison: Comparison) -> dict[str, str]:
    """For each other model's label, that of the one plain LSTM that is otherwise the same.

    The learning rate may differ too, since each model has its own, and so may a family's shape.
    """

    def own_keys(pool: Pool) -> tuple[str, ...]:
        model = pool.first.training_config.get("model") or {}
        if model.get("family"):
            return ("model.",)
        own = {
            "model.cell": model.get("cell") != "lstm",
            "model.timescales": model.get("timescales"),
        }
        return tuple(key for key in own if own[key])

    partners = {}
    for pool in (pool for pool in comparison.pools if own_keys(pool)):
        lstms = [each for each in comparison.of(pool.kind) if not own_keys(each)]
        for allowed in ((*own_keys(pool), "optimizer.learning_rate"), own_keys(pool)):
            differences = [_differing([pool.settings, lstm.settings]) for lstm in lstms]
            is_alike = [all(key.startswith(allowed) for key in keys) for keys in differences]
            if sum(is_alike) == 1:
                partners[pool.label] = lstms[is_alike.index(True)].label
    return partners
