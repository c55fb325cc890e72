"""Each passage is read as it is, and with another's beginning. The gain is the difference in loss.

Cutting the context instead would also count the time that slow units need to settle.
"""

from collections.abc import Iterator
from functools import partial
from math import ceil, nan
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray

from lm_dynamics.analyses import carriers
from lm_dynamics.analyses.carriers import CARRIERS, DISTANT, KEPT, RANDOM_GROUPS, TARGETS
from lm_dynamics.core.progress import with_progress
from lm_dynamics.measures.covariance import covariance
from lm_dynamics.measures.directions import Rotations
from lm_dynamics.measures.statistics import SMALL_COST, estimate, share_lost
from lm_dynamics.models.protocol import gathered
from lm_dynamics.models.units import HEAD, Directions, Holding, Site, Units, UnitSpace, holding
from lm_dynamics.pipeline.passages import Passages, Text
from lm_dynamics.pipeline.stages import Job, Stage, StageTables

_ONE_IN, _FEWEST_PASSAGES = 10, 4


class Groups(NamedTuple):
    kind: str
    variants: list[Units]  # the slowest, and then the random groups
    hold: Holding
    overlap: float = nan


class Carriers(Stage):
    needs = ("readout",)
    gives = (CARRIERS,)

    def run(self, job: Job) -> StageTables:
        source, length = getattr(job.plan.settings, "ablation_text", None), DISTANT + KEPT + TARGETS
        text = job.material.text if source is None else job.material.read(source)
        count = job.plan.settings_of(carriers.CarrierSettings).carrier_passages
        passages = text.passages(count, length, self.name)
        if len(passages) < _FEWEST_PASSAGES or passages.shape[1] < length:
            job.note("No slow group was held: the text or the model's context is too short.")
            return {}
        with job.timed(self.name):
            if not (kinds := [*_slow_units(job, text), *_slow_directions(job, passages)]):
                job.note("No slow group was held: that needs windows or directions.")
                return {}
            gain, rows = estimate(intact := _gains(job, passages, {}, holding)), []
            for kind, variants, hold, overlap in kinds:
                shares = np.full((len(variants), 3), nan)  # each with its interval
                if gain.low >= SMALL_COST:  # else there is nothing to have a share of
                    shown = with_progress(variants, len(variants), f"Holding groups of {kind}")
                    held = (_gains(job, passages, units, hold) for units in shown)
                    shares = np.array([share_lost(intact, gains) for gains in held])
                size = sum(len(list(units)) for units in variants[0].values())
                control = shares[1:, 0].mean()
                rows.append((kind, size, len(passages), *gain, *shares[0], control, overlap))
        return {CARRIERS: pd.DataFrame(rows, columns=CARRIERS.names)}


def _gains(job: Job, passages: Passages, units: Units, hold: Holding) -> NDArray[np.float64]:
    """Of each passage, in nats a target. Their order is random, so neighbours are unrelated."""
    replaced = np.hstack([np.roll(passages, 1, 0)[:, :DISTANT], passages[:, DISTANT:]])
    rows, at = np.vstack([passages, replaced]), np.arange(passages.shape[1])[-TARGETS:]
    held = hold([units] * len(rows))
    scores = job.model.network.score(rows, [at] * len(rows), job.model.codec.start, held)
    intact, without = scores[:, at].cpu().double().mean(1).view(2, -1).numpy()
    return intact - without


def _slow_units(job: Job, text: Text) -> Iterator[Groups]:
    """The tenth whose windows reach furthest. A random group has as many of each layer's others."""
    network = job.model.network
    name = job.plan.state if network.is_recurrent else HEAD
    windows = job.tables.get("windows.csv" if name == job.plan.state else "head_windows.csv")
    if windows is None:
        return
    live = windows.dropna(subset="far")
    slower_half = live[live.groupby("layer")["far"].rank(ascending=False, pct=True) <= 0.5]
    slowest, rng = (
        slower_half.nlargest(ceil(len(live) / _ONE_IN), "far"),
        job.rng("random carriers"),
    )
    variants: list[dict[UnitSpace, list[int]]] = [{} for _ in range(1 + RANDOM_GROUPS)]
    for layer in slowest["layer"].unique().tolist():
        space = network.space(network.ablated_site(Site(layer, name)))
        own, every = (rows["unit"][rows["layer"] == layer].tolist() for rows in (slowest, live))
        others = np.setdiff1d(every, own)
        for number, variant in enumerate(variants):
            variant[space] = rng.choice(others, len(own), replace=False).tolist() if number else own
    if variants[0]:
        hold = text.holding(network, list(variants[0]), job.held_at)
        yield Groups("units" if network.is_recurrent else "heads", [*variants], hold)


def _slow_directions(job: Job, passages: Passages) -> Iterator[Groups]:
    """The studied layer's, and random ones of the same variance. All are held at their means."""
    network, site = job.model.network, Site(job.plan.layer, job.plan.state)
    if f"vectors_{site.layer}" not in (arrays := job.tables.get("directions.npz", {})):
        return
    slow = job.tables["directions.csv"].query("layer == @site.layer and kind == 'slow'")
    real = [
        torch.from_numpy(arrays[f"{part}_{site.layer}"][slow["direction"]]).double()
        for part in ("vectors", "writes")
    ]
    states = gathered(network.activations(passages, [site], prefix=job.model.codec.start))[site]
    rotations = Rotations(covariance(states := states.cpu(), states))
    drawn = rotations.draw(real[0], real[1], RANDOM_GROUPS, job.rng("random carriers"))
    means: dict[UnitSpace, torch.Tensor] = {
        Directions(site, *(x.float().to(network.device) for x in pair)): pair[0].float()
        @ states.mean(0)
        for pair in [real, *zip(*drawn, strict=True)]
    }
    variants: list[Units] = [{space: range(space.count)} for space in means]
    yield Groups("directions", variants, partial(holding, values=means), rotations.overlap(real[0]))


def stages(job: Job) -> Iterator[Stage]:
    if job.plan.settings_of(carriers.CarrierSettings).carrier_passages:
        yield Carriers()
