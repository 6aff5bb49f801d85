"""A user's policy can do all that `cost` can, with the names in docs/python.md alone."""

from collections import Counter
from dataclasses import dataclass

import pytest
from support.traces import session, trace_file

from warmturn.api import Policy, load_trace, simulate
from warmturn.common.errors import UsageError
from warmturn.routing.policies.cost import Cost

FLEET = {"prefill_workers": 2, "decode_workers": 2}


@pytest.fixture
def trace(tmp_path):
    return load_trace(trace_file(tmp_path, session("a", [9000, 9100, 9200]), session("b", [500, 20_000])))


def test_it_chooses_the_prefill_worker_and_whether_to_skip_it(trace):
    class Contrary(Policy):
        def pick_prefill_worker(self, candidates, situation):
            return candidates[-1]

        def pick(self, candidates, situation):
            assert situation.prefill_worker.name == "prefill-1"
            return candidates[0]

        def skips_prefill_worker(self, worker, situation):
            return worker.uncached_tokens > 5000

    records = simulate(trace, policy=Contrary, **FLEET).records
    through = {record.request_id: record.prefill_worker for record in records}
    assert through == {"a1": None, "a2": "prefill-1", "a3": "prefill-1", "b1": "prefill-1", "b2": None}


def test_it_sees_the_sessions_name_and_hears_of_each_turns_end(trace):
    placed = []
    ended = []

    class Listening(Policy):
        def pick(self, candidates, situation):
            placed.append(situation.session)
            assert len(set(candidates)) == 2
            return candidates[situation.session == "b"]

        def on_turn_end(self, end):
            ended.append(end)

    records = simulate(trace, policy=Listening, direct_workers=2).records
    assert Counter(placed) == {"a": 3, "b": 2}
    heard = [(end.session, end.worker, end.prompt_tokens, end.cached_tokens, end.output_tokens) for end in ended]
    assert heard == [(r.session_id, r.worker, r.prompt_tokens, r.cached_tokens, r.output_tokens) for r in records]
    assert [end.ttft_s for end in ended] == pytest.approx([record.ttft_s for record in records])
    assert {end.outcome for end in ended} == {"ok"}


def test_the_core_knows_cost_by_neither_name_nor_class(trace):
    class Wrapped(Policy):
        pick = Cost().pick
        pick_prefill_worker = Cost().pick_prefill_worker
        skips_prefill_worker = Cost().skips_prefill_worker

    assert simulate(trace, policy=Wrapped, **FLEET).records == simulate(trace, policy="cost", **FLEET).records


def test_one_with_no_pick_is_refused_before_any_turn(trace):
    class Misspelt(Policy):
        def choose(self, candidates, situation):
            return candidates[0]

    for policy in (Misspelt, Misspelt()):
        with pytest.raises(UsageError, match="has no `pick` method"):
            simulate(trace, policy=policy)


def test_a_field_with_no_default_is_named_until_a_weight_sets_it(trace):
    @dataclass
    class Fixed(Policy):
        index: int

        def pick(self, candidates, situation):
            return candidates[self.index]

    with pytest.raises(UsageError, match=r"missing a required argument: 'index'.*--policy-weights"):
        simulate(trace, policy=Fixed, direct_workers=2)
    records = simulate(trace, policy=Fixed, policy_weights="index=1", direct_workers=2).records
    assert {record.worker for record in records} == {"direct-1"}
