"""A network's activations as a user asks for them: after each token, or each word as written."""

from collections.abc import Iterable, Mapping, Set

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lm_dynamics.core.errors import DataError, SettingError, warn
from lm_dynamics.models.prediction import sentence_start, windows
from lm_dynamics.models.protocol import Ids, Network, gathered, named_sites
from lm_dynamics.models.trees import Index
from lm_dynamics.models.units import Site
from lm_dynamics.text.codec import Codec, WordReader

States = NDArray[np.float32]


def token_states(network: Network, ids: Ids) -> list[dict[str, States]]:
    sites = [site for site in network.sites if site.layer >= 0]
    layers: list[dict[str, States]] = [{} for _ in network.widths]
    for site, x in gathered(network.activations([ids], sites)).items():
        layers[site.layer][site.name] = _by_unit(network, site, x.cpu().numpy())
    return layers


def word_states(
    network: Network, codec: Codec, words: Iterable[str], layer: int, name: str | None
) -> States:
    site, start = _site(network, layer, name), sentence_start(codec)
    ids, last_tokens = _read(codec, _checked(words))
    places, uses = np.unique(last_tokens, return_inverse=True)
    states = np.full((len(places), network.sites[site]), np.nan, np.float32)
    if len(ids):
        begins, ends = np.array(windows(network, len(start), len(ids)))[:, ::2].T
        rows = [ids[begin:end] for begin, end in zip(begins, ends, strict=True)]
        own = np.split(places, places.searchsorted([0, *ends]))[1:-1]  # past the window before
        at = [some - begin for some, begin in zip(own, begins, strict=True)]
        for chunk in network.activations(rows, [site], at, start):
            read = begins[chunk.rows.cpu().numpy()] + chunk.positions.cpu().numpy()
            states[places.searchsorted(read)] = chunk.values[site].cpu().numpy()
    return _by_unit(network, site, states if len(places) == len(uses) else states[uses])


def _by_unit(network: Network, site: Site, states: States) -> States:
    """The second axis counts units, so a head's dimensions get a third."""
    space = network.space(site)
    return states if space.size == 1 else states.reshape(-1, space.count, space.size)


def _site(network: Network, layer: int, name: str | None) -> Site:
    names = list(dict.fromkeys(site.name for site in network.sites))
    sites = named_sites(network, network.state_names[-1] if name is None else name, names)
    for site in sites:
        if isinstance(layer, int | np.integer) and site.layer == layer:
            return site
    raise SettingError(
        f"layer {layer!r:.60} of this {network.kind} has no site {sites[0].name!r}.\n"
        f"Choose one of the layers {[site.layer for site in sites]}."
    )


def _checked(words: Iterable[str]) -> list[str]:
    is_list = isinstance(words, Iterable) and not isinstance(
        words, str | Set | Mapping | pd.DataFrame
    )
    if not (listed := list(words) if is_list else []):
        raise DataError(
            f"words must be a list of one or more words, not {words!r:.60}.\n"
            "Pass text.split(), or a table's column of words."
        )
    for number, word in enumerate(listed):
        if not isinstance(word, str) or not word.strip():
            raise DataError(
                f"word {number} is {word!r:.60}, which is blank or not text.\nLeave it out. To "
                "keep words such as null as text, give pandas keep_default_na=False and dtype=str."
            )
    return [word.strip() for word in listed]


def _read(codec: Codec, words: list[str]) -> tuple[Index, Index]:
    """The ids, and the position by which each word has been read. -1 is before the first token."""
    text = " ".join(words)
    written = WordReader(codec)(text)
    # An entry such as "New York" is several of the reader's words.
    offsets, end = [], 0
    for word in written.words:
        offsets.append(text.index(word, end))
        end = offsets[-1] + len(word)
    entries = np.cumsum([len(word) + 1 for word in words]).searchsorted(offsets, "right")
    readable = written.ids >= 0
    counts = readable & (written.owners >= 0)
    if codec.by_character:
        counts &= np.array(written.tokens) != " "
    last_tokens = np.full(len(words), -1)
    np.maximum.at(last_tokens, entries[written.owners[counts]], readable.cumsum()[counts] - 1)
    if len(unknown := np.unique(entries[written.owners[written.unknown]])):
        fate = f"read as {codec.vocabulary.unknown}" if readable.all() else "left out"
        warn(
            f"The vocabulary lacks all or part of {len(unknown):,} of these {len(words):,} words, "
            f"such as {words[unknown[0]]!r}. What it lacks is {fate}."
        )
    return written.ids[readable], np.maximum.accumulate(last_tokens)
