"""A stack of cells reads a tree a level at a time, so a shared beginning is read once."""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from lm_dynamics.models.recurrent.cells import Cell, State
from lm_dynamics.models.trees import Tree
from lm_dynamics.models.units import Interventions


def read_tree(
    cells: Sequence[Cell],
    embed: Callable[[Tensor], Tensor],
    tree: Tree,
    wanted: Tensor,
    interventions: Interventions,
) -> Iterator[Tensor]:
    """As `Network.read_tree`. All that comes before the lowest held layer's step is done once."""
    device = wanted.device
    nodes = torch.arange(len(tree), device=device)
    parents, depths = (torch.as_tensor(x).to(device) for x in (tree.parents, tree.depths))

    def through(layers: range, projected: Tensor, variants: Tensor) -> Tensor:
        """The first layer's projected input -> the last one's output in each variant."""
        states: dict[int, State] = {}  # each part is (variants, nodes of the level above, width)
        outputs, start, chosen = [], 0, [each.of(variants) for each in interventions]
        for level in tree.levels:
            above, shape = parents[level] - start, (len(variants), level.stop - level.start)
            x = projected[level].expand(*shape, -1).flatten(0, 1)
            for layer in layers:
                cell = cells[layer]
                if layer in states:
                    before = [part.index_select(1, above).flatten(0, 1) for part in states[layer]]
                else:
                    before = [x.new_zeros(len(x), cell.width) for _ in cell.state_names]
                after = [part.unflatten(0, shape) for part in cell.step(x, tuple(before))[0]]
                for each in (each for each in chosen if each.space.site.layer == layer):
                    part = cell.state_names.index(each.space.site.name)
                    after[part] = each.applied(after[part], depths[level], nodes[level])
                states[layer] = tuple(after)
                if layer + 1 in layers:
                    x = cells[layer + 1].project(cell.passed_on(after[0].flatten(0, 1)))
            outputs.append(after[0])
            start = level.start
        return torch.cat(outputs, 1)

    # The first layer's input depends on the token alone.
    tokens, uses = torch.as_tensor(tree.tokens).to(device).unique(return_inverse=True)
    x = torch.cat([cells[0].project(embed(some)) for some in tokens.split(512)])[uses]
    if lowest := min((each.space.site.layer for each in interventions), default=0):
        below = through(range(lowest), x, nodes[:1])[0]
        x = cells[lowest].project(cells[lowest - 1].passed_on(below))
    for variants in tree.variants(len(interventions[0].units) if interventions else 1, device):
        yield through(range(lowest, len(cells)), x, variants).index_select(1, wanted)
