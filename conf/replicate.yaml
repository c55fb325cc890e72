# The settings are in lm_dynamics/cli/replicate.py, and the models in studies.py beside it (see docs/claims.md).
defaults:
  - _self_
