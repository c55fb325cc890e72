# @package hydra
# These files replace Hydra's own defaults, whichever config is the primary one.
# A dot leaves the folder to `out`.
run:
  dir: .
sweep:
  dir: .
  subdir: .
