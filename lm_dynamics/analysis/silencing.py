"""Score the same passages many times over, each time with other units of one layer held at 0."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lm_dynamics.analysis.calibration import repeated
from lm_dynamics.analysis.passages import Ids
from lm_dynamics.models.cells import State
from lm_dynamics.models.network import Network
from lm_dynamics.models.precision import measuring
from lm_dynamics.models.scoring import target_log_probabilities

Silenced = tuple[int, list[int]]
"""The number of a passage, and the units to silence while it is read."""

_RUNS = 1024  # read side by side
_TOKENS = 2048  # whose input to the silenced layer is held at once


def silenced_log_probabilities(
    network: Network, start: list[State], passages: Ids, layer: int, runs: list[Silenced]
) -> NDArray[np.float32]:
    """Of each token after the first, read from the state `start`: (runs, time - 1)."""
    numbers = np.array([number for number, _ in runs])
    masks = np.zeros((len(runs), network.cells[layer].width), dtype=bool)
    for row, (_, units) in enumerate(runs):
        masks[row, units] = True
    scores = np.empty((len(runs), passages.shape[1] - 1), dtype=np.float32)
    by_passage = np.argsort(numbers, kind="stable")
    with measuring(network):
        for batch in np.array_split(by_passage, -(-len(runs) // _RUNS)):
            distinct, uses = np.unique(numbers[batch], return_inverse=True)
            ids, used, mask = (
                torch.as_tensor(x, device=network.device)
                for x in (passages[distinct].T, uses, masks[batch])
            )
            inputs = (x[used] for x in _projected_inputs(network, start, ids[:-1], layer))
            tops = _silenced_outputs(network, start, inputs, layer, mask)
            # Filled in place: small results kept between large buffers would fragment the heap.
            found = torch.empty(len(ids) - 1, len(batch), dtype=torch.float32, device=ids.device)
            for time, top in enumerate(tops):
                found[time] = target_log_probabilities(network, top, ids[time + 1, used])
            scores[batch] = found.T.cpu().numpy()
    return scores


def _projected_inputs(
    network: Network, start: list[State], ids: Tensor, layer: int
) -> Iterator[Tensor]:
    """What reaches `layer` at each step. Silencing cannot change it, so runs share it."""
    states = repeated(start, ids.shape[1])
    for window in ids.split(max(1, _TOKENS // ids.shape[1])):
        x = network.embed(window)
        for below in range(layer):
            x, states[below] = network.cells[below](x, states[below])
        yield from network.cells[layer].project(x)


def _silenced_outputs(
    network: Network, start: list[State], inputs: Iterator[Tensor], layer: int, mask: Tensor
) -> Iterator[Tensor]:
    """The top layer's output at each step: (runs, width)."""

    def silence(state: State) -> State:
        return (state[0].masked_fill(mask, 0.0), *state[1:])

    state, *above = repeated(start[layer:], len(mask))
    state = silence(state)
    for projected in inputs:
        state = silence(network.cells[layer].step(projected, state)[0])
        outputs, above = network.run(state[0][None], above, start=layer + 1)
        yield outputs[-1][0] if outputs else state[0]
