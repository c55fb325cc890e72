"""The entry points and their --help. Slow imports wait until they are needed."""

import argparse
import sys
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from pathlib import Path

from lm_dynamics.cli.process import importing, program, reporting_errors
from lm_dynamics.core.errors import SettingError

# In each of these texts, `$0` stands for the command.
_TRAIN_HELP = """\
Train a language model, and measure what it learns when.

usage: $0 [NAME=VALUE ...]

  model=word_lstm         or word_gru, char_lstm, char_gru, transformer, mamba
  model.family=gpt2       with model=transformer, any causal family of transformers
  model.hidden_size=200   or a width for each layer: [400,200]
  data.path=PATH          a text file, a folder, JSON Lines or a MediaWiki dump
                          (default: a sample of Wikipedia); or data=wikitext2
  data.vocab_size=10000   keep only the commonest words
  optimizer=classic       the papers' SGD recipe, and a recurrent model's default;
                          `fast` gets a good model sooner, but its AdamW and unigram
                          bias remove most of the correlation of gradient
                          concentration with frequency
  trainer.max_steps=N     or trainer.max_epochs=N
  trainer.devices=N       GPUs, or CPU processes
  trainer.precision=32    or bf16-mixed, 16-mixed, auto
  trainer.NAME=VALUE      any other argument of Lightning's Trainer
  +callbacks.NAME._target_=CLASS   a Lightning callback
  init=CHECKPOINT         fine-tune that model
  probes.treebank=FILE    gold POS tags in CoNLL-U, in any language; or `ewt`
  probes.pairs=PATH       score minimal pairs as it trains; or `blimp`, `agreement`
  probes.reading=FILE     fit its surprisal to human reading times as it trains
  probes.suites=PATH      score test suites in SyntaxGym's format as it trains
  probes=none             train only; analysing the run folder probes it later
  logger=wandb            also log to Weights & Biases; or tensorboard, csv
  experiment=NAME         a preset from conf/experiment, such as demo
  out=DIR  seed=N
  resume=true             continue the run in `out`, with its own settings

  -m, --multirun          a run for each value: -m seed=1,2,3; with Hydra's plugins,
                          hydra/launcher=joblib or submitit_slurm, hydra/sweeper=optuna
  --cfg                   print every setting, and stop
  --config-dir DIR        also look there for presets, such as DIR/experiment/mine.yaml
  --config-path DIR --config-name NAME   your own config, or a run's folder and `config`

examples:
  $0 experiment=demo out=runs/first
  $0 model=char_gru data.path=novels/ optimizer=fast trainer.max_steps=2000

Every setting is in docs/configuration.md.
"""

_ANALYZE_HELP = """\
Map each unit's timescale and the connections of any checkpoint, and test units by ablation.

usage: $0 checkpoint=PATH [NAME=VALUE ...]

  checkpoint=PATH         a file, ours or anyone's; or a run folder, folder or glob
                          of snapshots, to follow them over training; or `gulordava`
  vocab=FILE              the vocabulary, if the checkpoint holds none
  text=PATH               the text to map it on (default: the run's held-out text)
  analysis=default        or function (what the units do), behaviour (what the model
                          does, with no map), paper, full, timescales, none
  pairs=PATH              minimal pairs: a file, a folder, or `blimp`
  reading=FILE            human reading times, to fit its surprisal to
  suites=PATH             test suites in SyntaxGym's format: a file or a folder
  analysis.trials=100     sentences to map
  analysis.z=Z            the threshold of a strong projection
  analysis.ablate=[3,17]  also ablate these units
  analysis.stimuli=FILE   your own context and shared pairs
  compare=PATH            compare every layer with those of a second model
  data.path=PATH          the training corpus, to probe someone else's snapshots
  probes=none             do not probe the snapshots of a run
  logger=wandb            also log to Weights & Biases
  out=DIR  seed=N
  resume=true             finish the interrupted analysis in `out`

  -m, --multirun          an analysis for each value: -m seed=1,2,3
  --cfg                   print every setting, and stop

examples:
  $0 checkpoint=runs/first/checkpoints/best.ckpt
  $0 checkpoint=runs/first analysis=full text=novel.txt
  $0 checkpoint=theirs.pt vocab=vocab.txt text=novel.txt

Every setting is in docs/configuration.md.
"""

_REPLICATE_HELP = """\
Put both papers' claims to the test: train and analyse several models and seeds, and judge them.
It takes about six hours on two cores. The same command goes on from where it stopped.

usage: $0 [NAME=VALUE ...]

  study=architectures     or quick, a first look in ten minutes; or gpu, full or recipes
  only=[mamba,gru]        run only these of its models now
  corpus=wikitext2        or your own, as data.path takes it
  treebank=ewt            or a CoNLL-U file; these names are downloaded
  text=anna_karenina      the text that models are mapped on
  seeds=[0,1,2]           a verdict needs three; by default the matched models get five
  models.NAME="..."       your own models, each as overrides of train.py
  pretrained={}           leave out the pretrained transformers, which are downloaded
  z=3                     the threshold of a strong projection, for every model
  train="..."             further overrides for every training run
  analyze="..."           and for every analysis
  jobs=2                  how many run side by side
  out=runs/replicate

  --cfg                   print every setting, and stop

example:
  $0 corpus=wiki/ text=novel.txt models.gru="model=word_gru trainer.max_epochs=2"

Its models and rules are in docs/study.md, and our results in docs/claims.md.
"""

_GENERATE_HELP = """\
Continue a prompt with text that is drawn from a model.

usage: $0 checkpoint=PATH [NAME=VALUE ...]

  checkpoint=PATH         any model that can be analysed
  vocab=FILE              the vocabulary, if the checkpoint holds none
  prompt="TEXT"           by default, the model begins a paragraph
  tokens=50  seed=0
  temperature=1.0         0 always takes the likeliest token

example:
  $0 checkpoint=runs/first/checkpoints/best.ckpt prompt="The river" temperature=0.8
"""

_PERPLEXITY_HELP = """\
Print a model's perplexity on a text, for each of the model's own tokens.

usage: $0 checkpoint=PATH text=PATH [NAME=VALUE ...]

  checkpoint=PATH         any model that can be analysed
  vocab=FILE              the vocabulary, if the checkpoint holds none
  text=PATH               a file or a folder; or a sentence itself

example:
  $0 checkpoint=runs/first/checkpoints/best.ckpt text=novel.txt
"""

_SURPRISAL_HELP = """\
Give each word's surprisal in bits, as a CSV table with a row for each word as it was written.

usage: $0 checkpoint=PATH text=PATH [NAME=VALUE ...]

  checkpoint=PATH         any model that can be analysed
  vocab=FILE              the vocabulary, if the checkpoint holds none
  text=PATH               a sentence on each line, or a CSV or TSV file, whose other
                          columns are kept; or a sentence itself
  column=NAME             the heading of the sentences (default: sentence or text)
  group=NAME              for a table with a word to a row: the column whose value
                          the rows of one text share
  steps=all               of a run or a series: score every snapshot, or [0,500]
  boundary=false          for a subword model, leave out that the word ends
  silenced="{1:[3,17]}"   hold these units of layer 1 at zero
  site=head               take those for heads; or `mlp`
  out=FILE                write the table there, and do not print it

example:
  $0 checkpoint=hf:openai-community/gpt2 text=items.csv out=surprisal.csv
"""

_REPORT_HELP = """\
Redraw the report of a run or an analysis, or compare several, from their tables alone.

usage: $0 DIR... [out=DIR]

Runs that differ only in seed are pooled; others are overlaid. The papers' claims are
judged over the seeds, in claims.csv.

examples:
  $0 runs/first
  $0 runs/lstm runs/gru out=runs/comparison
"""


def _run(module: str, name: str, usage: str) -> None:
    """Run the `Command` that `module` holds under `name` in capitals."""
    if not _helped(name, usage):
        with reporting_errors():
            from lm_dynamics.cli.jobs import run_jobs

            command = getattr(import_module(f"lm_dynamics.cli.{module}"), name.upper())
            run_jobs(command, sys.argv[1:])


train = partial(_run, "runs", "train", _TRAIN_HELP)
analyze = partial(_run, "runs", "analyze", _ANALYZE_HELP)
replicate = partial(_run, "replicate", "replicate", _REPLICATE_HELP)
generate = partial(_run, "predicting", "generate", _GENERATE_HELP)
perplexity = partial(_run, "predicting", "perplexity", _PERPLEXITY_HELP)
surprisal = partial(_run, "predicting", "surprisal", _SURPRISAL_HELP)


def report() -> None:
    if not _helped("report", _REPORT_HELP):
        with reporting_errors():
            _redraw(sys.argv[1:])


def dashboard() -> None:
    parser = argparse.ArgumentParser(description="Create the W&B dashboard of a project.")
    parser.add_argument("entity", help="the W&B user or team")
    parser.add_argument("project", help="what logger.project was for the runs")
    arguments = parser.parse_args()
    with reporting_errors():
        from lm_dynamics.analyses import ANALYSES
        from lm_dynamics.report.dashboard import create_dashboard

        print(create_dashboard(arguments.entity, arguments.project, ANALYSES))


def _helped(name: str, text: str) -> bool:
    if asked := bool({"-h", "--help"} & set(sys.argv[1:])):
        print(text.replace("$0", program(name)), end="")
    return asked


def _redraw(arguments: Sequence[str]) -> None:
    with importing():
        from lm_dynamics.api.reports import write_report
        from lm_dynamics.core.folders import SWEEP_FILES, new_folder
        from lm_dynamics.study.page import write_comparison

    outs = [each.removeprefix("out=") for each in arguments if each.startswith("out=")]
    folders = [Path(each).expanduser() for each in arguments if not each.startswith("out=")]
    folders = [each for each in folders if each.name not in SWEEP_FILES]  # from SWEEP/*
    out = Path(outs[-1]).expanduser() if outs else None
    if not folders:
        raise SettingError("no folder was named.\nUsage: lm-report DIR... [out=DIR]")
    is_in_place = out and [out.resolve()] == [folder.resolve() for folder in folders]
    if out and (out / "summary.json").exists() and not is_in_place:
        raise SettingError(f"{out} holds a run, whose report would be lost.\nChoose another out=.")
    if len(folders) == 1:
        report = write_report(folders[0], out)
    else:
        report = write_comparison(folders, out or new_folder("comparison"))
    print(f"Report: {report}")
