import logging

from lm_dynamics.core.progress import with_progress


def test_long_work_logs_how_far_it_is_and_short_work_says_nothing(monkeypatch, caplog):
    now = [1.0]
    monkeypatch.setattr("tqdm.std.time", lambda: now[0])
    caplog.set_level(logging.INFO, "lm_dynamics")
    for seconds in (1, 60):
        for _ in with_progress(range(4), 4, "Reading"):
            now[0] += seconds
    assert len(caplog.messages) == 4 and all(map(str.isprintable, caplog.messages))
    assert all(part in caplog.messages[0] for part in ("Reading", "25%", "03:00"))
