import pytest

from lm_dynamics.probes.schedule import probe_steps
from lm_dynamics.probes.settings import ProbeSettings


def test_steps_are_log_spaced_through_the_first_tenth_and_then_every_tenth():
    early = [0, 1, 2, 4, 8, 16, 32, 64, 128, 256]
    assert probe_steps(5120, ProbeSettings()) == [*early, *range(512, 5121, 512)]


@pytest.mark.parametrize("max_steps", [0, 1, 3, 10])
def test_a_very_short_run_is_probed_at_every_step(max_steps):
    assert probe_steps(max_steps, ProbeSettings()) == list(range(max_steps + 1))


def test_given_steps_are_taken_as_far_as_the_run_goes():
    assert probe_steps(50, ProbeSettings(steps=[40, 5, 5, 900])) == [5, 40]
