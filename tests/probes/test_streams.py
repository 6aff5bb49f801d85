import pytest

from warmturn.measure.exchange import Exchange
from warmturn.probes.streams import BatchStreams, first_token_delay_s
from warmturn.wire.apis import Usage

STEP_S = 0.01


def stream(times_s, is_counted=True):
    chunks = [(time_s, (index + 1) * is_counted) for index, time_s in enumerate(times_s)]
    usage = Usage(output_tokens=len(times_s))
    return Exchange(0.0, first_token_s=times_s[0], last_token_s=times_s[-1], chunks=chunks, usage=usage)


def steps(first, last, lost_s=0.0):
    return [step * STEP_S + lost_s for step in range(first, last + 1)]


@pytest.mark.parametrize("is_counted", [True, False])
def test_first_tokens_that_the_front_end_held_back_do_not_shorten_the_step(is_counted):
    held_back = stream([max(time_s, 0.2) for time_s in steps(1, 48)], is_counted)
    last = stream(steps(21, 68), is_counted)
    assert BatchStreams([held_back, last]).step_s == pytest.approx(STEP_S)


def test_a_first_token_is_as_late_as_the_later_ones_show():
    assert first_token_delay_s(stream([max(time_s, 0.035) for time_s in steps(1, 48)])) == pytest.approx(0.025)
    assert first_token_delay_s(stream(steps(1, 48))) == pytest.approx(0)


def test_streams_that_never_ran_together_have_no_step():
    assert BatchStreams([stream(steps(1, 10)), stream(steps(11, 20))]).step_s is None


def test_a_mixed_step_counts_what_the_streams_lost_and_not_what_they_made_up():
    newcomer = Exchange(sent_s=0.105, ended_s=0.2)
    # The front end holds their tokens while it reads the prompt. Then one step takes 30 ms longer.
    held = [0.15] * 5
    streams = BatchStreams([stream([*steps(1, 10), *held, *steps(16, 16), *steps(17, 40, lost_s=0.03)])])
    assert streams.mixed_step_s(newcomer, STEP_S) == pytest.approx(STEP_S + 0.03)
    assert streams.mixed_step_s(Exchange(sent_s=0.4, ended_s=0.5), STEP_S) is None


def test_a_mixed_step_is_never_shorter_than_a_usual_one():
    streams = BatchStreams([stream(steps(1, 40))])
    assert streams.mixed_step_s(Exchange(sent_s=0.105, ended_s=0.2), 1.1 * STEP_S) == pytest.approx(1.1 * STEP_S)
