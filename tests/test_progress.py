import logging

from lm_dynamics import progress


def test_long_work_says_how_much_time_is_left_and_short_work_says_nothing(monkeypatch, caplog):
    now = [0.0]
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    caplog.set_level(logging.INFO, "lm_dynamics")
    for seconds in (1, 60):
        for _ in progress.with_progress(range(4), 4, "Reading"):
            now[0] += seconds
    assert caplog.messages == [
        "Reading: 25% done, about 3 min left",
        "Reading: 50% done, about 2 min left",
        "Reading: 75% done, about 60 s left",
    ]
