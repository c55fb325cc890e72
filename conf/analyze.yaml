# The defaults are written once, in the settings classes (see docs/configuration.md).
# A preset holds only what it changes.
defaults:
  - analysis: default
  - data: null
  - probes: default
  - logger: none
  - _self_
