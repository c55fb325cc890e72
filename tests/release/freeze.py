"""Writes what a release stores and what it offers, for later releases to be tested against.

Run it once for each release, with that release's code on the path and a folder that is new:

    git worktree add /tmp/released 69e7e4c
    PYTHONPATH=/tmp/released python tests/release/freeze.py tests/release/v1

Reports and figures are left out, since they are drawn again from the tables.
"""

import contextlib
import inspect
import json
import random
import shutil
import signal
import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import yaml

import lm_dynamics
from lm_dynamics.cli import main

TINY = (
    "data.path=corpus.jsonl model.hidden_size=8 trainer.batch_size=8 trainer.sequence_length=12 "
    "trainer.max_steps=40 trainer.validate_every=10 trainer.log_every=5 probes.steps=[0,10,40] "
    "probes.tagger_steps=15 probes.tagger_width=8 probes.rank=4 probes.passage_words=48 "
    "probes.warmup=4 probes.taggers=[pos,topic] probes.types=20"
)
SMALL = (
    "analysis.trials=10 analysis.random_contexts=3 analysis.resamples=10 analysis.passages=4 "
    "analysis.passage_tokens=60 analysis.matched_groups=3 analysis.normalisation_tokens=2000 "
    "analysis.shared_words=12 analysis.context_words=6 analysis.ablate=[1,2] analysis.z=1.5"
)
TRAININGS = {
    "finished": f"{TINY} optimizer=fast",
    "unfinished": f"{TINY} probes.enabled=false optimizer.learning_rate=5 probes.steps=[0,40]",
    "characters": f"{TINY} model=char_gru model.embedding_size=6 optimizer=fast probes=none",
}
ANALYSES = {
    "analysis": f"checkpoint=finished compare=characters.ckpt {SMALL} "
    "analysis.conditions=[position,sentence,shuffled] analysis.split_after=7",
    "character_analysis": f"checkpoint=characters.ckpt text=corpus.jsonl {SMALL} "
    "analysis.untrained=false analysis.context_characters=12 analysis.shared_characters=20",
}
SENTENCE = "The old farmer saw a river, and a horse crossed the bridge."
STOP_AT = 17
NOUNS = "farmer river house garden horse letter window teacher market bridge doctor village"


def write_corpus(path):
    rng = random.Random(1)

    def thing(nouns):
        return f"{rng.choice(['the', 'a'])} {rng.choice(['', 'old ', 'small '])}{rng.choice(nouns)}"

    def clause(nouns):
        places = [f"{rng.choice(['near', 'in', 'behind'])} {thing(nouns)}" for _ in range(3)]
        verb = rng.choice(["saw", "found", "crossed", "left"])
        return " ".join([thing(nouns), verb, thing(nouns), *places[: rng.randint(1, 3)]])

    def document():
        nouns = rng.sample(NOUNS.split(), 5)
        sentences = [
            ", and ".join(clause(nouns) for _ in range(rng.randint(1, 2))).capitalize() + "."
            for _ in range(24)
        ]
        return "\n\n".join(" ".join(sentences[n : n + 4]) for n in range(0, 24, 4))

    path.write_text("".join(json.dumps({"text": document()}) + "\n" for _ in range(20)))


def run(name, arguments):
    sys.argv = [f"{name}.py", *arguments.split()]
    getattr(main, name)()


@contextlib.contextmanager
def terminated_at(step):
    """SIGTERM arrives during that update, as it does when a scheduler ends a job."""
    updates = iter(range(1, 10**6))

    def count(*_):
        if next(updates) == step:
            signal.raise_signal(signal.SIGTERM)

    from torch.optim.optimizer import register_optimizer_step_post_hook

    with register_optimizer_step_post_hook(count), contextlib.suppress(SystemExit):
        yield


def model_numbers(path):
    model = lm_dynamics.load(path)
    tokens = model.tokenize(SENTENCE)
    return {
        "tokens": tokens,
        "log_probabilities": model.log_probabilities(tokens).tolist(),
        "silenced": model.log_probabilities(tokens, silenced={0: [1], 1: [0, 5]}).tolist(),
        "last_states": [{k: v[-1].tolist() for k, v in s.items()} for s in model.states(tokens)],
    }


def signature(function):
    """Each argument with its kind and default, as `inspect` prints them without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return [
        f"{p.kind.name} {p.replace(annotation=p.empty)}"
        for p in parameters
        if not p.name.startswith("_")
    ]


def library_surface():
    """The public names: a function's or method's arguments, or None for an attribute."""
    surface = {}
    for name in lm_dynamics.__all__:
        value = getattr(lm_dynamics, name)
        is_error = inspect.isclass(value) and issubclass(value, Exception)
        surface[name] = None if is_error else signature(value)
        if inspect.isclass(value):
            for member in [*vars(value), *inspect.get_annotations(value)]:
                found = getattr(value, member, None)
                if not member.startswith("_"):
                    surface[f"{name}.{member}"] = (
                        signature(found) if inspect.isroutine(found) else None
                    )
    return surface


def flattened(values, prefix=""):
    for key, value in values.items():
        if isinstance(value, dict) and value:
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def output_surface(folder):
    """By file: a table's columns, an archive's arrays, or the keys of the summary."""
    surface = {}
    for name, table in lm_dynamics.Results.read(folder).items():
        if isinstance(table, pd.DataFrame):
            surface[name] = list(table.columns)
        elif name != "config":
            surface[name] = list(dict(flattened(table))) if isinstance(table, dict) else []
    return surface


def default_overrides(name):
    with tempfile.TemporaryFile("w+") as printed, contextlib.redirect_stdout(printed):
        run(name, "--cfg")
        printed.seek(0)
        return dict(flattened(yaml.safe_load(printed)))


def freeze(checkout):
    write_corpus(Path("corpus.jsonl"))
    run("train", f"{TRAININGS['finished']} out=finished")
    run("train", f"{TRAININGS['characters']} out=characters")
    shutil.move("characters/checkpoints/best.ckpt", "characters.ckpt")
    with terminated_at(STOP_AT):
        run("train", f"{TRAININGS['unfinished']} out=unfinished")
    shutil.copytree("unfinished", "resumed")
    run("train", f"{TRAININGS['unfinished']} out=resumed resume=true")
    for out, arguments in ANALYSES.items():
        run("analyze", f"{arguments} out={out}")
    run("report", "finished analysis out=comparison")

    weights = torch.load("resumed/checkpoints/last.ckpt")["state_dict"]
    np.savez("resumed_weights.npz", **{name: w.numpy() for name, w in weights.items()})
    shutil.move("resumed/metrics.csv", "resumed_metrics.csv")
    folders = ["finished", "unfinished", *ANALYSES]
    numbers = {
        "commands": {"train": TRAININGS, "analyze": ANALYSES},
        "sentence": SENTENCE,
        "models": {
            p: model_numbers(p) for p in ("characters.ckpt", "finished/checkpoints/last.ckpt")
        },
        "figures": {f: sorted(p.stem for p in Path(f).glob("figures/*.png")) for f in folders},
    }
    surface = {
        "library": library_surface(),
        "scripts": list(
            tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]
        ),
        "presets": sorted(f"{p.parent.name}={p.stem}" for p in checkout.glob("conf/*/*.yaml")),
        "overrides": {name: default_overrides(name) for name in ("train", "analyze", "replicate")},
        "outputs": {folder: output_surface(folder) for folder in ("finished", *ANALYSES)},
        "comparison": {
            p.name: list(pd.read_csv(p)) for p in sorted(Path("comparison").glob("*.csv"))
        },
    }
    for name, content in {"numbers": numbers, "surface": surface}.items():
        Path(f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")

    for folder in ("characters", "resumed", "comparison", *(f"{f}/figures" for f in folders)):
        shutil.rmtree(folder)
    for file in [*Path().glob("*/report.html"), *Path().glob("*/.lock")]:
        file.unlink()


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    with contextlib.chdir(target):
        freeze(Path(lm_dynamics.__file__).parents[1])
