# The models and settings are in lm_dynamics/cli/replicate.py (see docs/claims.md).
defaults:
  - _self_
