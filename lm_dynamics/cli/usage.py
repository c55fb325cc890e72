"""What --help prints. `$0` stands for the command."""

TRAIN = """\
Train a recurrent language model, and measure what it learns when.

usage: $0 [NAME=VALUE ...]

  model=word_lstm         or word_gru, char_lstm, char_gru
  model.hidden_size=200   or a width for each layer: [400,200]
  data.path=PATH          a text file, a folder, JSON Lines or a MediaWiki dump
                          (default: a sample of Wikipedia); or data=wikitext2
  data.vocab_size=10000   keep only the commonest words
  optimizer=classic       the papers' SGD recipe; `fast` gets a good model sooner,
                          but its AdamW and unigram bias remove most of the
                          correlation of gradient concentration with frequency
  trainer.max_steps=N     or trainer.max_epochs=N
  trainer.devices=N       GPUs, or CPU processes
  trainer.precision=32    or bf16, auto
  probes.treebank=FILE    gold POS tags in CoNLL-U, in any language; or `ewt`
  probes=none             train only; analysing the run folder probes it later
  logger=wandb            also log to Weights & Biases
  experiment=NAME         a preset from conf/experiment, such as demo
  out=DIR  seed=N
  resume=true             continue the run in `out`, with its own settings

  -m, --multirun          a run for each value: -m seed=1,2,3
  --cfg                   print every setting, and stop
  --config-dir DIR        also look there for presets, such as DIR/experiment/mine.yaml

examples:
  $0 experiment=demo out=runs/first
  $0 model=char_gru data.path=novels/ optimizer=fast trainer.max_steps=2000

Every setting is in docs/configuration.md.
"""

ANALYZE = """\
Map each unit's timescale and the connections of any checkpoint, and test units by ablation.

usage: $0 checkpoint=PATH [NAME=VALUE ...]

  checkpoint=PATH         a file, ours or anyone's; or a run folder, folder or glob
                          of snapshots, to follow them over training; or `gulordava`
  vocab=FILE              the vocabulary, if the checkpoint holds none
  text=PATH               the text to map it on (default: the run's held-out text)
  analysis=default        or paper, full, timescales, none
  analysis.trials=100     sentences to map
  analysis.z=Z            the threshold of a strong projection
  analysis.ablate=[3,17]  also ablate these units
  analysis.stimuli=FILE   your own context and shared pairs
  compare=PATH            compare every layer with those of a second model
  data.path=PATH          the training corpus, to probe someone else's snapshots
  probes=none             do not probe the snapshots of a run
  logger=wandb            also log to Weights & Biases
  out=DIR  seed=N

  -m, --multirun          an analysis for each value: -m seed=1,2,3
  --cfg                   print every setting, and stop

examples:
  $0 checkpoint=runs/first/checkpoints/best.ckpt
  $0 checkpoint=runs/first analysis=full text=novel.txt
  $0 checkpoint=theirs.pt vocab=vocab.txt text=novel.txt

Every setting is in docs/configuration.md.
"""

REPLICATE = """\
Put both papers' claims to the test: train and analyse several models and seeds, and judge them.
It takes up to two hours on two cores. The same command goes on from where it stopped.

usage: $0 [NAME=VALUE ...]

  corpus=wikitext2        or your own, as data.path takes it
  treebank=ewt            or a CoNLL-U file; these names are downloaded
  text=anna_karenina      the text that models are mapped on
  seeds=[0,1,2]           a verdict needs three
  models.NAME="..."       your own models, each as overrides of train.py
  variants={}             leave out the comparison of recipes
  z=3                     the threshold of a strong projection, for every model
  train="..."             further overrides for every training run
  analyze="..."           and for every analysis
  jobs=2                  how many run side by side
  out=runs/replicate

  --cfg                   print every setting, and stop

example:
  $0 corpus=wiki/ text=novel.txt models.gru="model=word_gru trainer.max_epochs=2"

The claims and their rules are in docs/claims.md.
"""

REPORT = """\
Redraw the report of a run or an analysis, or compare several, from their tables alone.

usage: $0 DIR... [out=DIR]

Runs that differ only in seed are pooled; others are overlaid. The papers' claims are
judged over the seeds, in claims.csv.

examples:
  $0 runs/first
  $0 runs/lstm runs/gru out=runs/comparison
"""
