# The study is written once, in lm_dynamics/cli/study.py (see docs/claims.md).
defaults:
  - _self_
