import shlex

import pytest

ANALYSIS = """analysis.trials=10 analysis.random_contexts=2 analysis.normalisation_tokens=300
analysis.window_passages=16
analysis.resamples=5 analysis.passages=3 analysis.passage_tokens=60 analysis.matched_groups=2
analysis.conditions=[shuffled] analysis.untrained=false
analysis.context_distances=[2,16] analysis.context_passages=8 analysis.feature_words=1024"""


@pytest.fixture
def study(tiny, toy_text, tmp_path):
    return [
        f"corpus={toy_text}",
        f"text={toy_text / 'story-00.txt'}",
        "treebank=null",
        "seeds=[4]",
        "models.mine=model=word_gru",
        f"train={shlex.join(tiny[1:])} probes.taggers=[topic]",
        f"analyze={ANALYSIS}",
        f"out={tmp_path / 'study'}",
    ]
