"""`benchmark-live` with no flag: small agent sessions on this machine's cores.

The targets and the pauses are multiples of what an idle worker takes, so a fast machine and a slow one are as busy and
are judged alike. docs/architecture.md has the rules.
"""

from dataclasses import replace
from statistics import fmean

from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import EngineSettings, FleetSettings
from warmturn.measure.records import UnloadedSpeed
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.modelling.ideal_prefill import IdealPrefill
from warmturn.trace.agents import make_agent_trace
from warmturn.trace.model import Trace
from warmturn.trace.reshape import keep_requests, scale_lengths, start_families_at
from warmturn.trace.settings import AgentTraceSettings
from warmturn.wire.info import StepTimes
from warmturn.worker.settings import ModelSettings

_SESSIONS = 10
_TURNS = 8
_LENGTH_SCALE = 0.008
# On the trace's clock. A longer pause would leave the end of a run to one session.
_MAX_THINK_S = 30.0
_START_INTERVAL_S = 6.0
# The mean pause, in mean unloaded turns. It keeps two workers busy for a good half of the time.
_PAUSE_TURNS = 4.5
# For each layout, of one idle worker's time. Past it, sessions lose their last turns.
_MOST_WORK_S = 32.0
_LEAST_TURNS = 3

# The targets, in unloaded decode steps.
_TTFT_STEPS = 10
_TPOT_STEPS = 3


def is_demo_fleet(fleet: Fleet) -> bool:
    has_usual_model = fleet.model in (ModelSettings(), ModelSettings(device="cpu"))
    return has_usual_model and fleet.engine == EngineSettings() and fleet.hosts == (FleetSettings(),)


def on_cpu(fleet: Fleet) -> Fleet:
    """Two workers would take turns on a GPU, and so show nothing of how they share a load."""
    return replace(fleet, model=replace(fleet.model, device="cpu"))


def demo_sessions(seed: int) -> Trace:
    """They start one after another, and have equally many turns, so that the load is even."""
    # Sessions differ in length, so they are generated far too long and then cut.
    settings = AgentTraceSettings(
        session_count=_SESSIONS, turns_per_session=4 * _TURNS, subagent_probability=0, seed=seed
    )
    sessions = _first_turns(make_agent_trace(settings), _TURNS)
    return start_families_at(sessions, [index * _START_INTERVAL_S for index in range(_SESSIONS)])


def size_demo(sessions: Trace, load: LoadSettings, speed: UnloadedSpeed) -> tuple[Trace, LoadSettings]:
    """Returns the turns that this machine has time for, and their scales."""
    for turn_count in range(_TURNS, _LEAST_TURNS - 1, -1):
        sample = _first_turns(sessions, turn_count)
        turns_s = _unloaded_turns_s(scale_lengths(sample, _LENGTH_SCALE), speed)
        if sum(turns_s) <= _MOST_WORK_S:
            break
    pause_s = fmean(min(request.think_s, _MAX_THINK_S) for request in sample.requests if request.think_s is not None)
    time_scale = _rounded(pause_s / (_PAUSE_TURNS * fmean(turns_s)))
    return sample, replace(load, length_scale=_LENGTH_SCALE, time_scale=time_scale, max_think_s=_MAX_THINK_S)


def demo_targets(speed: UnloadedSpeed) -> TargetSettings:
    step_s = _rounded(speed.decode_step_s)
    return TargetSettings(slo_ttft_s=round(_TTFT_STEPS * step_s, 6), slo_tpot_ms=round(_TPOT_STEPS * 1000 * step_s, 3))


def demo_ideal_prefill(speed: UnloadedSpeed) -> IdealPrefill:
    token_s = _rounded(speed.prefill_token_s)
    times = StepTimes(fixed_s=0, weights_s=0, per_token_s=token_s, per_attended_pair_s=0, per_context_token_s=0)
    return IdealPrefill(f"{1000 * token_s:g} ms a token", times)


def describe_targets(speed: UnloadedSpeed) -> str:
    return (
        f"{_TTFT_STEPS} and {_TPOT_STEPS} times an idle worker's decode step of "
        f"{1000 * _rounded(speed.decode_step_s):g} ms. That and its prefill were timed before the first run"
    )


def _first_turns(trace: Trace, count: int) -> Trace:
    return keep_requests(trace, {request.request_id for request in trace.requests if request.turn <= count})


def _unloaded_turns_s(trace: Trace, speed: UnloadedSpeed) -> list[float]:
    """Each turn's time on an idle worker that has its history."""
    reusable = trace.reusable_tokens()
    turns_s = []
    for request in trace.requests:
        new_tokens = request.input_length - reusable[request.request_id]
        turns_s.append(new_tokens * speed.prefill_token_s + request.output_length * speed.decode_step_s)
    return turns_s


def _rounded(value: float) -> float:
    """To two significant figures, which is as well as a machine's speed can be known."""
    return float(f"{value:.2g}")
