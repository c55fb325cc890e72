# The defaults are written once, in the settings classes (see docs/configuration.md).
# A preset holds only what it changes.
defaults:
  - model: word_lstm
  - data: sample
  - optimizer: default
  - trainer: default
  - probes: default
  - logger: none
  - experiment: null
  # What an experiment sets for one model alone.
  - optional matched@_global_: ${oc.select:experiment,none}_${oc.select:model,none}
  - _self_
