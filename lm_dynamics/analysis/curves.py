"""How far each unit is from where it would be with the true context, token by token."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.analysis.calibration import Calibration, repeated
from lm_dynamics.analysis.trials import Tokens, Trial
from lm_dynamics.models.cells import State
from lm_dynamics.models.precision import measuring

Run = tuple[Tokens, int]
"""A context, and the number of the trial whose shared segment follows it."""


@dataclass(frozen=True)
class Curves:
    """One layer's curves for each trial, averaged over its random contexts."""

    difference: NDArray[np.float32]  # (trials, units, positions)
    correlation: NDArray[np.float32]  # (trials, positions)

    def mean(self) -> NDArray[np.float64]:
        return self.difference.mean(0, dtype=np.float64)

    def error(self) -> NDArray[np.float64]:
        return self.difference.std(0, ddof=1) / np.sqrt(len(self.difference))


def measure_curves(calibration: Calibration, trials: Sequence[Trial], onset: int) -> list[Curves]:
    """By layer. Every context must have `onset` tokens or more."""
    with measuring(calibration.network):
        reader = _Reader(calibration, trials, onset)
        intact = reader.zeros()
        for numbers, position, layer, z in reader.read([(t.context,) for t in trials]):
            intact[layer][position, numbers] = z
        difference = reader.zeros()
        correlation = [layer.new_zeros(layer.shape[:2]) for layer in intact]
        for numbers, position, layer, z in reader.read([t.random_contexts for t in trials]):
            true = intact[layer][position].index_select(0, numbers)
            correlation[layer][position].index_add_(0, numbers, _pearson(true, z))
            difference[layer][position].index_add_(0, numbers, true.sub_(z).abs_())
    counts = intact[0].new_tensor([len(trial.random_contexts) for trial in trials])
    return [
        Curves(d.div_(counts[:, None]).permute(1, 2, 0).cpu().numpy(), (r / counts).T.cpu().numpy())
        for d, r in zip(difference, correlation, strict=True)
    ]


def curve_arrays(curves: Sequence[Curves], prefix: str = "") -> dict[str, NDArray[np.floating]]:
    """As curves.npz holds them."""
    arrays: dict[str, NDArray[np.floating]] = {}
    for number, layer in enumerate(curves):
        arrays[f"{prefix}difference_{number}"] = layer.mean()
        arrays[f"{prefix}error_{number}"] = layer.error()
        arrays[f"{prefix}correlation_{number}"] = layer.correlation
    return arrays


def _pearson(a: Tensor, b: Tensor) -> Tensor:
    a, b = a - a.mean(1, keepdim=True), b - b.mean(1, keepdim=True)
    lengths = torch.linalg.vector_norm(a, dim=1) * torch.linalg.vector_norm(b, dim=1)
    return (a.mul_(b).sum(1) / lengths).clamp_(-1, 1)


class _Reader:
    """Runs contexts and the shared segments after them, and keeps no state longer than a step."""

    def __init__(self, calibration: Calibration, trials: Sequence[Trial], onset: int) -> None:
        self.calibration, self.network, self.onset = calibration, calibration.network, onset
        self.mapped = self.network.cells[0].state_names.index(calibration.state)
        ids = sorted({i for t in trials for part in t.parts() for i in part})
        self.row = {token: row for row, token in enumerate(ids)}
        # The first layer's input depends on the token alone, so it is projected once for each.
        first = self.network.cells[0]
        self.projected = calibration.mean[0].new_empty(len(ids), len(first.blocks) * first.width)
        for rows, some in zip(self.projected.split(512), self._tensor(ids).split(512), strict=True):
            rows.copy_(first.project(self.network.embed(some)))
        self.shared = self._tensor([[self.row[i] for i in t.shared] for t in trials]).T

    def zeros(self) -> list[Tensor]:
        """By layer, (positions, trials, width)."""
        shape = (self.onset + len(self.shared), self.shared.shape[1])
        return [self.projected.new_zeros(*shape, cell.width) for cell in self.network.cells]

    def read(
        self, contexts: Sequence[Sequence[Tokens]]
    ) -> Iterator[tuple[Tensor, int, int, Tensor]]:
        """For each trial's contexts: trial numbers, position, layer and z-scores (runs, width)."""
        runs = [(context, number) for number, own in enumerate(contexts) for context in own]
        # Longest first: like lengths end up together, and so do the uses of one context.
        runs.sort(key=lambda run: (-len(run[0]), run))
        size = 512 if self.network.device.type == "cpu" else 8192
        for first in range(0, len(runs), size):
            batch = runs[first : first + size]
            numbers = self._tensor([number for _, number in batch])
            for position, scores in enumerate(self._window(batch, numbers)):
                yield from ((numbers, position, layer, z) for layer, z in enumerate(scores))

    def _window(self, runs: Sequence[Run], numbers: Tensor) -> Iterator[list[Tensor]]:
        """Each layer's z-scores of `runs`, at each position of the window."""
        distinct = {context: n for n, context in enumerate(dict.fromkeys(c for c, _ in runs))}
        uses = self._tensor([distinct[context] for context, _ in runs])
        for ends in self._context_ends(list(distinct)):
            yield [z.index_select(0, uses) for z in self._z_scores(ends)]
        states = [tuple(part.index_select(0, uses) for part in state) for state in ends]
        for tokens in self.shared[:, numbers]:
            states = self._step(tokens, states)
            yield self._z_scores(states)

    def _z_scores(self, states: Sequence[State]) -> list[Tensor]:
        return [self.calibration.z_scores(n, state[self.mapped]) for n, state in enumerate(states)]

    def _context_ends(self, contexts: Sequence[Tokens]) -> Iterator[list[State]]:
        """The states after each of the last `onset` tokens of `contexts`, given longest first.

        They all end together: a shorter one joins the batch later, so there is no padding.
        """
        start = self.calibration.start
        states = repeated(start, 0)
        for left in range(len(contexts[0]), 0, -1):
            tokens = [self.row[context[-left]] for context in contexts if len(context) >= left]
            if joining := len(tokens) - len(states[0][0]):
                pairs = zip(states, repeated(start, joining), strict=True)
                states = [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in pairs]
            states = self._step(self._tensor(tokens), states)
            if left <= self.onset:
                yield states

    def _step(self, tokens: Tensor, states: Sequence[State]) -> list[State]:
        stepped: list[State] = []
        for cell, state in zip(self.network.cells, states, strict=True):
            below = (
                cell.project(stepped[-1][0]) if stepped else self.projected.index_select(0, tokens)
            )
            stepped.append(cell.step(below, state)[0])
        return stepped

    def _tensor(self, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(values, device=self.network.device)
