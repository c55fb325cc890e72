# The settings are in lm_dynamics/cli/replicate_plan.py, and the models in lm_dynamics/study/designs.py (see docs/study.md).
defaults:
  - _self_
