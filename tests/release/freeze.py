"""Writes what a release stores and what it offers, for later releases to be tested against.

Run it once for each release, with that release's code on the path and a folder that is new:

    git worktree add /tmp/released bb191f6
    PYTHONPATH=/tmp/released python tests/release/freeze.py tests/release/v2

Reports and figures are left out, since they are drawn again from the tables.
"""

import contextlib
import inspect
import json
import random
import re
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
    "analysis.shared_words=12 analysis.context_words=6 analysis.ablate=[1,2] analysis.z=1.5 "
    "analysis.context_distances=[2,16] analysis.context_passages=8 analysis.feature_words=1024"
)
TRAININGS = {
    "finished": f"{TINY} optimizer=fast probes.pairs=pairs.csv",
    "unfinished": f"{TINY} probes.enabled=false optimizer.learning_rate=5 probes.steps=[0,40]",
    "characters": f"{TINY} model=char_gru model.embedding_size=6 optimizer=fast probes=none",
}
ANALYSES = {
    "analysis": f"checkpoint=finished compare=characters.ckpt {SMALL} "
    "analysis.conditions=[position,sentence,shuffled] analysis.split_after=7",
    "character_analysis": f"checkpoint=characters.ckpt text=corpus.jsonl {SMALL} "
    "analysis.untrained=false analysis.context_characters=12 analysis.shared_characters=20",
    "function_analysis": f"checkpoint=finished analysis=function pairs=pairs.csv {SMALL} "
    "analysis.stages=programs/custom_stage.py:SlowCost",
    "transformer_analysis": f"checkpoint=recorded_transformer text=corpus.jsonl {SMALL} "
    "probes=none analysis.warmup=10",
}
INTERRUPTED = f"checkpoint=finished analysis=timescales {SMALL} out=interrupted_analysis"
RECORDED = ["recorded", "recorded_transformer"]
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


def write_pairs(path):
    nouns, verbs = NOUNS.split(), ["saw", "found", "crossed", "left"]
    rows = [
        {"condition": verb, "good": f"The {a} {verb} the {b}.", "bad": f"The {a} {verb} {b} the."}
        for verb in verbs[:2]
        for a in nouns[:4]
        for b in nouns
    ]
    pd.DataFrame(rows).to_csv(path, index=False)


def copy_programs(checkout):
    """The examples, and every block of code in the user docs, by page and language."""
    shutil.copytree(checkout / "examples", "programs", ignore=shutil.ignore_patterns("__*"))
    block = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
    pages = [checkout / "README.md", *sorted(checkout.glob("docs/*.md"))]
    return [
        {"page": page.name, "language": language, "code": code}
        for page in pages
        for language, code in block.findall(page.read_text("utf-8"))
    ]


def record_other_loops():
    """Runs that `Recorder` wrote, of an LSTM and of a transformer."""
    from tokenizers import ByteLevelBPETokenizer
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    torch.manual_seed(0)
    words = list(lm_dynamics.load("finished").vocabulary.tokens)
    parts = [torch.nn.Embedding(len(words), 6), torch.nn.LSTM(6, 8), torch.nn.Linear(8, len(words))]
    pieces = ByteLevelBPETokenizer()
    pieces.train(["corpus.jsonl"], 300, special_tokens=["<|end|>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<|end|>")
    shape = {"n_embd": 8, "n_layer": 2, "n_head": 2, "n_positions": 128, "initializer_range": 0.3}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape)
    models = [(torch.nn.ModuleList(parts), words), (GPT2LMHeadModel(config), tokenizer)]
    small = {"steps": [0, 2], "taggers": [], "passage_words": 24, "warmup": 4, "types": 20}
    for out, (model, vocab) in zip(RECORDED, models, strict=True):
        with lm_dynamics.Recorder(model, "corpus.jsonl", vocab, out, **small) as recorder:
            for loss in (3.0, 2.5):
                for weights in model.parameters():
                    weights.data += 0.02 * torch.randn_like(weights)
                recorder.step(loss)


class Interrupt(lm_dynamics.Stage):
    def run(self, job):
        raise KeyboardInterrupt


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
    silenced = {0: [1], 1: [0, 5]} if len(model.states(tokens)) > 1 else {0: [1]}
    return {
        "tokens": tokens,
        "log_probabilities": model.log_probabilities(tokens).tolist(),
        "silenced": model.log_probabilities(tokens, silenced=silenced).tolist(),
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
            bases = [base for base in value.__mro__ if base.__module__.startswith("lm_dynamics")]
            for member in (m for b in bases for m in [*vars(b), *inspect.get_annotations(b)]):
                attribute = getattr(value, member, None)
                is_method = inspect.isroutine(attribute) and callable(attribute)
                if not member.startswith("_"):
                    surface[f"{name}.{member}"] = signature(attribute) if is_method else None
    return surface


def documented(surface, checkout):
    """The names that the library's manual shows, and the arguments of those that it calls."""
    manual = (checkout / "docs" / "library.md").read_text("utf-8")
    shown = {name: re.findall(rf"[`.]{name.split('.')[-1]}\b(.)", manual) for name in surface}
    return {name: surface[name] if "(" in after else None for name, after in shown.items() if after}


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
    write_pairs(Path("pairs.csv"))
    manual = copy_programs(checkout)
    run("train", f"{TRAININGS['finished']} out=finished")
    record_other_loops()
    run("train", f"{TRAININGS['characters']} out=characters")
    shutil.move("characters/checkpoints/best.ckpt", "characters.ckpt")
    with terminated_at(STOP_AT):
        run("train", f"{TRAININGS['unfinished']} out=unfinished")
    shutil.copytree("unfinished", "resumed")
    run("train", f"{TRAININGS['unfinished']} out=resumed resume=true")
    for out, arguments in ANALYSES.items():
        run("analyze", f"{arguments} out={out}")
    with contextlib.suppress(SystemExit):
        run("analyze", f"{INTERRUPTED} analysis.stages=__main__.Interrupt")
    run("report", "finished analysis out=comparison")

    weights = torch.load("resumed/checkpoints/last.ckpt")["state_dict"]
    np.savez("resumed_weights.npz", **{name: w.numpy() for name, w in weights.items()})
    shutil.move("resumed/metrics.csv", "resumed_metrics.csv")
    folders = ["finished", "unfinished", *RECORDED, *ANALYSES, "interrupted_analysis"]
    models = ["characters.ckpt", "finished/checkpoints/last.ckpt", *RECORDED]
    numbers = {
        "commands": {"train": TRAININGS, "analyze": ANALYSES},
        "sentence": SENTENCE,
        "models": {path: model_numbers(path) for path in models},
        "figures": {f: sorted(p.stem for p in Path(f).glob("figures/*.png")) for f in folders},
    }
    surface = {
        "library": documented(library_surface(), checkout),
        "scripts": list(
            tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["scripts"]
        ),
        "presets": sorted(f"{p.parent.name}={p.stem}" for p in checkout.glob("conf/*/*.yaml")),
        "overrides": {name: default_overrides(name) for name in ("train", "analyze", "replicate")},
        "outputs": {folder: output_surface(folder) for folder in folders},
        "comparison": {
            p.name: list(pd.read_csv(p)) for p in sorted(Path("comparison").glob("*.csv"))
        },
    }
    for name, content in {"numbers": numbers, "surface": surface, "manual": manual}.items():
        Path(f"{name}.json").write_text(json.dumps(content, indent=1) + "\n")

    for folder in ("characters", "resumed", "comparison", *(f"{f}/figures" for f in folders)):
        shutil.rmtree(folder)
    shutil.rmtree("programs/__pycache__", ignore_errors=True)
    for file in [*Path().glob("*/report.html"), *Path().glob("*/.lock")]:
        file.unlink()


if __name__ == "__main__":
    (target := Path(sys.argv[1])).mkdir()
    with contextlib.chdir(target):
        freeze(Path(lm_dynamics.__file__).parents[1])
