"""The metrics of the read-outs, and their part of the summary."""

from typing import ClassVar

from lm_dynamics.pipeline.probes.summary import ProbeRecord

READOUT, READOUT_ERROR = "readout_accuracy", "readout_standard_error"
FAMILIES = {"readout": [READOUT, READOUT_ERROR]}


def tagger_name(group: str) -> str:
    return {"pos": "POS", "next_pos": "next POS"}.get(group, group)


class ReadoutSummary(ProbeRecord):
    key: ClassVar[str] = "probes.readouts"

    fitted_words: int
    """The words of the probe set on which the read-outs were fitted."""
    scored_words: int
    """Those on which they were scored."""
