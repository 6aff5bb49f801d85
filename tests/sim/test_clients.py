"""Simulated clients that wait, retry and give up. Most meet a gate that follows a script, so their times are exact."""

import csv
import json
from collections import Counter, defaultdict
from dataclasses import replace as replace_fields
from itertools import pairwise
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from support.processes import succeed
from support.traces import session, trace_file, trace_of

from warmturn.cli import main
from warmturn.fleet.model import Fleet
from warmturn.fleet.settings import FleetSettings
from warmturn.jobs.simulated.simulate import FleetModelRun
from warmturn.measure.settings import LoadSettings, TargetSettings
from warmturn.measure.stored import load_run
from warmturn.modelling.fleet_model import model_fleet
from warmturn.routing.bounds import Bound
from warmturn.routing.config import Mechanism
from warmturn.routing.gate import Patience, Verdict
from warmturn.sim.capacity import LoadTest, TrialLength
from warmturn.sim.search import Search
from warmturn.worker.settings import ModelSettings

MODEL = "Qwen/Qwen3-8B"
GOES = (0, None)


class ScriptedGate:
    """`rule` takes an arrival, and gives the seconds for which it is held and its Retry-After, if it is refused."""

    def __init__(self, rule):
        self.arrivals = []
        self._rule = rule
        self._held = []
        self._sends = Counter()

    @property
    def next_decision_s(self):
        return min((due_s for due_s, _ in self._held), default=None)

    def arrive(self, turn, now_s, parent_session, patience):
        name = turn.conversation.session.name
        self._sends[name] += 1
        arrival = SimpleNamespace(
            session=name, parent=parent_session, patience=patience, at_s=now_s, send=self._sends[name]
        )
        self.arrivals.append(arrival)
        held_s, retry_after_s = self._rule(arrival)
        verdict = Verdict(turn, held_s, retry_after_s)
        if not held_s:
            return verdict
        self._held.append((now_s + held_s, verdict))
        return None

    def decide(self, now_s):
        due = [verdict for due_s, verdict in self._held if due_s <= now_s]
        self._held = [each for each in self._held if each[0] > now_s]
        return due

    def leave(self, turn, now_s):
        pass

    def report(self, now_s):
        return SimpleNamespace(binds=Bound.DEVICE)


def fleet_with(new_gate):
    fleet = Fleet(hosts=(FleetSettings(direct_workers=1),), model=ModelSettings(model_path=MODEL))
    return replace_fields(model_fleet(fleet, Mechanism.PD_COLO, 16), new_gate=lambda router: new_gate())


def simulate(sessions, rule=lambda arrival: GOES, **load):
    gate = ScriptedGate(rule)
    run = FleetModelRun(trace_of(*sessions), fleet_with(lambda: gate), LoadSettings(**load), TargetSettings()).run()
    return run.records, run.summary, gate.arrivals


def long_session(name="a", turns=20, think_s=10, start_s=0.0):
    return session(name, range(1000, 1000 + 100 * turns, 100), output=1, think_s=think_s, start_s=start_s)


def sub_agent(name, after, turns=2, think_s=1.0):
    first, *later = long_session(name, turns, think_s)
    return [replace(first, after=after, think_s=think_s), *later]


def test_every_wait_counts_in_ttft_and_latency():
    answers = {1: (45, 20), 2: (45, 5), 3: (7, None), 4: (3, None)}
    (first, second), summary, arrivals = simulate([long_session(turns=2)], lambda arrival: answers[arrival.send])
    (unhindered, _), _, _ = simulate([long_session(turns=2)])

    assert [arrival.at_s for arrival in arrivals[:3]] == [0, 65, 115]
    assert (first.sent_s, first.lateness_s, first.waited_s, first.retries, first.is_newcomer) == (0, 0, 122, 2, True)
    assert first.ttft_s == pytest.approx(122 + unhindered.ttft_s)
    assert first.latency_s == pytest.approx(122 + unhindered.latency_s)
    assert (second.waited_s, second.retries, second.is_newcomer) == (3, 0, False)
    waits = summary.waits
    assert (summary.attainment, waits.newcomer_wait_s.max, waits.follow_ups_waited, waits.retries) == (0, 122, 1, 2)
    assert waits.session_worst_wait_s.max == waits.follow_up_ttft_s.max == second.ttft_s


@pytest.mark.parametrize(("options", "sends"), [({}, 11), ({"max_retries": 2}, 3), ({"max_retries": 0}, 1)])
def test_a_client_gives_up_and_all_that_its_family_owed_is_missed(options, sends):
    sessions = [long_session("a", 5), sub_agent("helper", "a2"), long_session("b", 3)]
    records, summary, arrivals = simulate(sessions, lambda each: (1, 2) if each.session == "a" else GOES, **options)

    assert Counter(arrival.session for arrival in arrivals) == {"a": sends, "b": 3}
    (lost,) = [record for record in records if record.error]
    assert (lost.request_id, lost.gave_up, lost.retries, lost.waited_s) == ("a1", True, sends - 1, 3 * sends - 2)
    assert (summary.abandoned, summary.turns, summary.attainment, summary.waits.newcomers_gave_up) == (6, 10, 0.3, 1)
    assert summary.waits.session_worst_wait_s.count == 1
    assert not summary.sustained
    assert not summary.can_be_ranked


def test_a_session_that_is_given_up_in_mid_task_stops_its_sub_agents_and_shows_its_wait():
    sessions = [long_session("a", 3), sub_agent("helper", "a1", turns=4, think_s=8)]
    _, summary, arrivals = simulate(
        sessions, lambda each: (9, 1) if each.session == "a" and each.send > 1 else GOES, max_retries=0
    )
    assert [arrival.session for arrival in arrivals] == ["a", "helper", "a", "helper"]
    assert (summary.abandoned, summary.turns, summary.waits.follow_ups_gave_up) == (3, 7, 1)
    assert summary.waits.session_worst_wait_s.max == pytest.approx(9)


def test_a_refused_turn_gives_its_slot_to_the_next():
    sessions = [long_session(f"s{number}-", 1) for number in range(2000)]
    _, summary, _ = simulate(sessions, lambda arrival: (0, 1), max_retries=0, concurrency_limit=1)
    assert summary.failed == 2000


def test_a_newcomer_from_the_warm_up_is_recorded_if_it_still_waits_when_that_ends():
    sessions = [long_session(name, 1) for name in ("early", "late")] + [long_session("lost", 20)]
    answers = {"early": (50, None), "late": (130, None), "lost": (10, 1)}
    (record,), summary, _ = simulate(sessions, lambda each: answers[each.session], warm_up_s=100, max_retries=0)
    assert (record.session_id, record.sent_s, summary.waits.newcomer_wait_s.max) == ("late", -100, 130)
    # On target, a turn would come every 12 s, and nine of them in the warm-up.
    assert summary.abandoned == 11


def test_those_that_a_later_newcomer_passed_are_counted():
    starts_s = {"first": 0, "twin": 0, "passed": 1, "lost": 2, "quick": 3, "last": 30}
    answers = {"first": (4, None), "twin": (2, None), "passed": (20, None), "lost": (9, 1), "quick": (1, None)}
    sessions = [long_session(name, 1, start_s=start_s) for name, start_s in starts_s.items()]
    waits = simulate(sessions, lambda each: answers.get(each.session, GOES), max_retries=0)[1].waits
    assert (waits.newcomers, waits.newcomers_waited, waits.newcomers_passed) == (6, 5, 2)


STEADY_LOADS = [{"session_rate": 600}, {"agents": 30}]


def family():
    return [long_session(), sub_agent("helper", "a3", turns=15, think_s=7), sub_agent("deep", "helper2")]


@pytest.mark.parametrize("load", STEADY_LOADS)
def test_a_sub_agent_names_its_root_even_where_that_was_cut_off(load):
    records, summary, arrivals = simulate(family(), steady_s=200, warm_up_s=40, **load)
    for arrival in arrivals:
        name, round_name = arrival.session.split("@")
        assert arrival.parent == (None if name == "a" else f"a@{round_name}")
    assert any(arrival.patience is Patience.LEAVES and arrival.parent for arrival in arrivals)
    assert {record.request_id.split("@")[0] for record in records if record.is_newcomer} == {"a1"}
    assert summary.waits.session_worst_wait_s.count == len({record.session_id.split("@")[1] for record in records})


@pytest.mark.parametrize("load", STEADY_LOADS)
def test_a_family_under_way_asks_once_and_is_left_out_whole_if_refused(load):
    def round_of(arrival):
        return int(arrival.session.split("@")[1])

    def rule(arrival):
        return (0, 60) if round_of(arrival) < 0 and round_of(arrival) % 2 else GOES

    records, summary, arrivals = simulate(family(), rule, steady_s=200, warm_up_s=40, **load)
    patience = defaultdict(list)
    for arrival in arrivals:
        patience[round_of(arrival)].append(arrival.patience)
    left_out = [number for number in patience if number < 0 and number % 2]
    assert summary.sessions_left_out == len(left_out) > 5
    for number, asked in patience.items():
        assert asked[0] is (Patience.LEAVES if number < 0 else Patience.WAITS)
        assert Patience.LEAVES not in asked[1:]
        assert number not in left_out or len(asked) == 1
    assert (summary.attainment, summary.turns, summary.failed) == (1, len(records), 0)
    assert not summary.sustained
    assert not summary.can_be_ranked


def test_goodput_is_over_the_measured_time_however_long_the_stragglers_wait():
    def rule(arrival):
        return (1800, None) if arrival.at_s > 110 else GOES

    records, summary, _ = simulate([long_session()], rule, session_rate=600, steady_s=200, warm_up_s=40, time_scale=2)
    good = [record for record in records if not record.waited_s]
    assert summary.duration_s > 1800
    assert summary.goodput_rps == len(good) / 100
    assert summary.good_prompt_tokens == pytest.approx(sum(record.input_length for record in good) / len(good))


@pytest.mark.parametrize("timing", ["think", "recorded"])
def test_an_agent_starts_its_next_session_when_the_last_has_ended_with_its_sub_agents(timing):
    sessions = [session(name, [1000, 1100], 1, start_s=500, think_s=5, gap_s=5) for name in "abc"]
    helper = [replace(each, arrival_s=520) for each in sub_agent("helper", "a1", turns=1, think_s=20)]
    records, _, _ = simulate([*sessions, helper], agents=1, steady_s=200, warm_up_s=0, timing=timing)

    starts = [(before, record) for before, record in pairwise(records) if record.is_newcomer]
    assert all(record.sent_s == pytest.approx(before.sent_s + before.latency_s) for before, record in starts)
    assert all(b.sent_s - a.sent_s == pytest.approx(5, abs=0.1) for a, b in pairwise(records) if b.turn == 2)
    drawn = [record.session_id for record in records if record.is_newcomer]
    assert [sorted(drawn[start : start + 3]) for start in (0, 3)] == [[f"{x}@+{n}" for x in "abc"] for n in (1, 2)]
    assert all(record.cached_tokens == 0 for record in records if record.turn == 1), "rounds share nothing"
    assert all(record.cached_tokens >= 992 for record in records if record.turn == 2)


def test_a_closed_loop_is_steady_from_its_start_and_follows_its_seed():
    sessions = [long_session("short", 4), long_session("long", 40)]
    first, again, other = (simulate(sessions, agents=40, steady_s=200, warm_up_s=40, seed=n)[0] for n in (1, 1, 2))
    assert first == again != other
    for half in (0, 1):
        turns = [record for record in first if record.sent_s // 100 == half]
        assert len(turns) == pytest.approx(100 * 40 * 44 / 420, rel=0.05)
        assert sum(each.session_id.startswith("long") for each in turns) / len(turns) == pytest.approx(0.9, abs=0.05)
    assert min(record.cached_tokens for record in first if record.turn > 1) > 0


def test_an_agent_that_is_left_out_or_gives_up_starts_anew_and_never_spins():
    _, summary, arrivals = simulate(
        [long_session()], lambda arrival: (0, 1), agents=1, steady_s=10, warm_up_s=40, max_retries=0
    )
    assert arrivals[1].at_s == arrivals[0].at_s
    assert [later.at_s - each.at_s for each, later in pairwise(arrivals[1:])] == pytest.approx(
        [1] * (len(arrivals) - 2)
    )
    assert (summary.sessions_left_out, summary.waits.newcomers_gave_up) == (1, 10)


def test_a_trial_fails_where_a_gate_turns_sessions_away_though_the_others_are_on_target():
    def trial_with(rule):
        test = LoadTest(trace_of(long_session()), LoadSettings(warm_up_s=40), TargetSettings())
        search = Search(test, fleet_with(lambda: ScriptedGate(rule)), TrialLength(1000), seed=0, attainment=0.9)
        search.try_rate(600)
        return search.bracket()

    assert trial_with(lambda arrival: GOES)[1] is None
    for rule in (
        lambda arrival: (0, 60) if arrival.patience is Patience.LEAVES else GOES,
        lambda arrival: (0.5, None) if arrival.patience is Patience.WAITS and arrival.send == 1 else GOES,
    ):
        passed, failed = trial_with(rule)
        assert passed is None
        assert (failed.attainment, failed.binds, failed.gate_bound) == (1, "gate", "device")


def test_an_overloaded_closed_loop_is_shown_everywhere_and_a_light_one_briefly(tmp_path, capsys):
    sessions = [session(name, range(20_000, 24_000, 200), 50, think_s=10) for name in "abc"]
    flags = ["--trace", trace_file(tmp_path, *sessions), "--model-path", MODEL, "--direct-workers", 1]
    flags += ["--kv-cache-bytes", "20GB", "--steady-s", 600, "--warm-up-s", 100, "--output", tmp_path / "run"]
    rows = ["Newcomers that waited", "Newcomers overtaken in line", "TTFT of follow-ups, p99", "Sessions left out"]

    succeed("simulate", *flags, "--agents", 40, "--max-retries", 1)
    printed = capsys.readouterr().out
    gated = load_run(tmp_path / "run")
    assert max(record.retries for record in gated.records) == 1
    succeed("report", tmp_path / "run", "--output", tmp_path / "report.html")
    for text in (printed, (tmp_path / "report.html").read_text()):
        assert all(words in text for words in (*rows, "closed loop of 40 agents", "worst wait, max", "mean prompt"))
    (row,) = csv.DictReader((tmp_path / "report.csv").read_text("utf-8-sig").splitlines())
    assert int(row["waits.newcomers_gave_up"]) == gated.summary.failed > 0
    assert {"waits.session_worst_wait_s.max", "good_prompt_tokens", "sessions_left_out", "abandoned"} <= set(row)
    succeed("profile", "--trace", flags[1], "--metrics", tmp_path / "run")

    succeed("simulate", *flags, "--agents", 40, "--no-gate")
    ungated = json.loads((tmp_path / "run.summary.json").read_text())
    assert (ungated["waits"]["newcomers_waited"], ungated["sessions_left_out"]) == (0, 0)
    assert ungated["goodput_rps"] < gated.summary.goodput_rps / 2

    capsys.readouterr()
    succeed("simulate", *flags, "--agents", 1)
    printed = capsys.readouterr().out
    assert "worst wait, max" in printed
    assert not any(words in printed for words in rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--agents 4", "--agents needs --steady-s"),
        ("--agents 0 --steady-s 9", "--agents must be a number above 0"),
        ("--agents 100001 --steady-s 9", "--agents must be at most 100000"),
        ("--agents 4 --steady-s 9 --session-rate 5", "--agents excludes"),
        ("--agents 4 --steady-s 9 --request-limit 5", "--agents excludes"),
        ("--agents 4 --steady-s 9 --no-pace", "--agents excludes"),
        ("--agents 4 --steady-s 1e12", "lower --agents or --steady-s"),
        ("--max-retries -1", "--max-retries must be a number 0 or more"),
    ],
)
def test_a_load_that_makes_no_sense_is_refused(flags, message, capsys):
    assert main.run(["simulate", *flags.split()]) == 2
    assert message in capsys.readouterr().err
