"""Lightning checkpoints. Hyper-parameters and callbacks may hold weights, but not the model's."""

from lm_dynamics.checkpoints.project import Project

PROJECT = Project(
    "Lightning",
    recognises=lambda found: "pytorch-lightning_version" in found.values,
    settings=lambda _found: {"weights": "state_dict"},
)
