import itertools
import json
import statistics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from support.traces import call_entry, session, trace_of

from warmturn.common.errors import UsageError
from warmturn.measure.prompts import IdPrompts, PromptTree
from warmturn.trace.agents import make_agent_trace
from warmturn.trace.formats.native import write_trace
from warmturn.trace.load import load_trace
from warmturn.trace.model import Trace
from warmturn.trace.reshape import keep_requests, scale_lengths
from warmturn.trace.sampling import sample_sessions
from warmturn.trace.settings import AgentTraceSettings, SampleSettings

SESSIONS = trace_of(
    session("a", [3000, 3100, 3200], start_s=0),
    session("b", [100, 5000], start_s=100),
    session("c", [9000], start_s=200, output=900),
    session("d", [2500, 2600], start_s=700),
)

ID_PROMPTS = IdPrompts(vocab_size=None)


def sampled(seed=0, least=(99, 0), **options):
    return "".join(
        sorted(
            {each.session_id for each in sample_sessions(SESSIONS, SampleSettings(**options), seed, *least).requests}
        )
    )


def common_prefix(left, right):
    count = min(len(left), len(right))
    return next(iter(np.flatnonzero(left[:count] != right[:count])), count)


@given(
    st.lists(st.tuples(st.text("ab", min_size=1, max_size=6), st.booleans()), min_size=1, max_size=10),
    st.sampled_from([1, 0.25]),
)
def test_any_two_prompts_share_what_they_did_after_sampling_and_scaling(tmp_path_factory, prompts, scale):
    ids = {}
    entries = [
        call_entry(index, [ids.setdefault(blocks[: end + 1], len(ids)) for end in range(len(blocks))], tail=0)
        for index, (blocks, _) in enumerate(prompts)
    ]
    path = tmp_path_factory.getbasetemp() / "shared.json"
    path.write_text(json.dumps({"block_size": 64, "requests": entries}))
    requests = load_trace(path).requests
    kept = {request.request_id: blocks for request, (blocks, keeps) in zip(requests, prompts, strict=True) if keeps}
    kept = kept or {requests[0].request_id: prompts[0][0]}
    independent = [replace(each, after=None) for each in requests]
    trace = scale_lengths(keep_requests(Trace(independent, True, True), kept), scale)

    maker = PromptTree(trace, salt=1)
    made = {
        each.request_id: np.array(json.loads(bytes(ID_PROMPTS.fields(maker.pieces(each))["prompt"])))
        for each in reversed(trace.requests)
    }
    for left, right in itertools.product(kept, repeat=2):
        blocks = common_prefix(np.array(list(kept[left])), np.array(list(kept[right])))
        # The first tokens of two fillers can be equal by chance.
        assert common_prefix(made[left], made[right]) - blocks * 64 * scale in (0, 1)


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, "abc"),
        ({"target_duration_s": 150}, "ab"),
        ({"start_time_s": 150}, "cd"),
        ({"min_turns": 2}, "ab"),
        ({"min_initial_input_tokens": 3000}, "ac"),
        ({"max_initial_input_tokens": 3000}, "ab"),
        ({"max_append_input_tokens": 92}, "ac"),
        ({"max_output_tokens": 100}, "ab"),
        ({"min_overlap_ratio": 0.9}, "ac"),
        ({"sample_profile": "small-append"}, "ac"),
        ({"sample_profile": "small-append", "min_initial_input_tokens": 5000}, "c"),
        ({"max_requests": 1}, "c"),
    ],
)
def test_each_filter(options, names):
    assert sampled(**options) == names


def test_the_rate_or_else_the_runs_need_decides_how_many_and_the_seed_which():
    assert {len(sampled(seed, session_sample_rate=0.5)) for seed in range(9)} == {2}
    assert {sampled(seed, least=(1, 0)) for seed in range(9)} == {"a", "b", "c"}
    assert sampled(least=(1, 6)) == "abc"


@pytest.mark.parametrize("options", [{"min_turns": 9}, {"min_turns": 2, "max_requests": 1}])
def test_an_empty_sample_names_its_filter(options):
    with pytest.raises(UsageError, match=f"empty.*--{list(options)[-1].replace('_', '-')}"):
        sampled(**options)


def test_a_generated_trace_is_shaped_like_an_agents_and_survives_a_round_trip(tmp_path):
    trace = make_agent_trace(AgentTraceSettings(session_count=40, turns_per_session=50))
    write_trace(trace, tmp_path / "agents.jsonl")
    assert load_trace(tmp_path / "agents.jsonl") == trace

    reusable = trace.reusable_tokens()
    appends = [each.input_length - reusable[each.request_id] for each in trace.requests if each.continues]
    pauses = [each.think_s for each in trace.requests if each.after]
    assert statistics.mean(appends) > 2 * statistics.median(appends)
    assert statistics.mean(pauses) > 2 * statistics.median(pauses)
    assert sum(reusable.values()) > 0.9 * sum(each.input_length for each in trace.requests)
    assert {family[0].shared_tokens for family in trace.families()[1:]} == {15_000}
    assert any(each.turn > 1 and not each.continues for each in trace.requests), "compaction"
    assert trace.session_count() > len(trace.families()) == 40, "sub-agents"
