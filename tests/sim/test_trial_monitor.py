"""Which waits at the gate count against a load."""

import pytest

from warmturn.measure.records import Record
from warmturn.sim.trial_monitor import is_held_back

LENGTHS = {"input_length": 1000, "output_length": 10, "ideal_cached_tokens": 0, "ideal_cached_prompt_tokens": 0}


@pytest.mark.parametrize(
    ("turn", "counts"),
    [
        ({"is_newcomer": True}, False),
        ({"is_newcomer": True, "waited_s": 0.5}, True),
        ({"is_newcomer": False, "waited_s": 5.0}, False),
        ({"is_newcomer": False, "waited_s": 60.0}, True),
        ({"is_newcomer": False, "waited_s": 5.0, "retries": 1}, True),
    ],
)
def test_a_follow_ups_short_wait_for_a_lane_is_no_sign_of_a_full_fleet(turn, counts):
    record = Record(request_id="a", session_id="a", turn=1, sent_s=0.0, lateness_s=0.0, **LENGTHS, **turn)
    assert is_held_back(record) == counts
