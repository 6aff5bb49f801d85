"""Teams: their keys, and what is kept apart."""

import logging
from contextlib import ExitStack, closing
from functools import partial

import pytest
from support.full_fleets import NO_WAIT, fill, keep_residents, turn
from support.gateways import ADMIN, assert_idle, engine, states
from support.http import call, complete, eventually, send
from support.mocks import fixed
from support.scripted import ScriptedWorker
from support.teams import key_of, teams_file
from support.threads import AgentThread, metric

from warmturn.common.errors import UsageError
from warmturn.gateway.teams_file import load_teams

SECRET = list(range(1000, 1600))
GROUPED = {"cache-group": "both"}


@pytest.fixture(autouse=True)
def quick_reloads(monkeypatch):
    monkeypatch.setattr("warmturn.gateway.team_directory._POLL_S", 0.01)


def ask(router, team, prompt=SECRET, **options):
    return complete(router.url, prompt, headers=key_of(team) | options.pop("headers", {}), **options)


def status_of(router, team):
    return call(f"{router.url}/v1/models", None, key_of(team)).status


def test_only_a_teams_key_gets_in_and_the_api_key_is_a_team(host, tmp_path, logged):
    router = host.router(direct=[host.timed_worker()], teams=teams_file(tmp_path, "a"), api_key="key-old")
    assert [status_of(router, team) for team in ("a", "old", "b", "é")] == [200, 200, 401, 401]
    assert [call(router.url + path).status for path in ("/v1/models", "/workers", "/readyz")] == [401, 403, 200]
    complete(router.url, "x", headers={"x-api-key": "key-a"})
    ask(router, "old")
    assert [entry["team"] for entry in logged(2)] == ["a", "default"]


def test_teams_close_the_list_of_workers_to_local_callers(host, tmp_path):
    router = host.router(direct=[host.timed_worker()], teams=teams_file(tmp_path, "a"))
    assert call(f"{router.url}/workers", None, key_of("a")).status == 403


@pytest.mark.parametrize("roles", [{"direct": 3}, {"prefill": 1, "decode": 2}], ids=["direct", "hand-off"])
@pytest.mark.parametrize("session", [None, "guessed"])
def test_a_right_guess_at_anothers_prompt_is_answered_as_a_wrong_one(host, tmp_path, roles, session):
    def seen_after(victims_prompt):
        workers = {role: [host.timed_worker() for _ in range(count)] for role, count in roles.items()}
        router = host.router(**workers, teams=teams_file(tmp_path, "a", "b"), policy="cost")
        ask(router, "a", victims_prompt[:400], session=session)
        assert ask(router, "a", victims_prompt, session=session).cached_tokens == 400
        reply = ask(router, "b", [*SECRET, 1], session=session)
        told = {name: value for name, value in reply.headers.items() if name.lower().startswith("x-warmturn")}
        counts = [{name: count for name, count in leg.items() if name.endswith("_tokens")} for leg in reply.legs]
        return reply.cached_tokens, told, counts

    right, wrong = seen_after(SECRET), seen_after(SECRET[::-1])
    assert right == wrong
    assert right[0] == 0


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "secret " * 200}], "max_tokens": 1}),
        ("/generate", {"input_ids": SECRET, "sampling_params": {"max_new_tokens": 1}}),
    ],
)
def test_a_cache_is_shared_within_a_group_and_by_every_router(host, tmp_path, path, body):
    def is_hit(router, team):
        answer = call(router.url + path, body, key_of(team)).json
        return (answer.get("meta_info") or answer["usage"]["prompt_tokens_details"])["cached_tokens"] > 0

    options = {"direct": [host.timed_worker()], "teams": teams_file(tmp_path, "both", a=GROUPED, b=GROUPED)}
    assert [is_hit(host.router(**options), team) for team in ("a", "b", "both", "both")] == [False, True, False, True]


def test_a_clients_salt_divides_its_own_cache_and_opens_no_other(host, tmp_path):
    scripted = ScriptedWorker(host)
    path = teams_file(tmp_path, "a", "b")
    ask(host.router(direct=[scripted], teams=path), "a", "x")
    salt_of_a = scripted.turns[0].body["cache_salt"]

    router = host.router(direct=[host.timed_worker()], teams=path)
    ask(router, "a")
    assert [ask(router, "b", cache_salt=salt).cached_tokens for salt in (salt_of_a, "a", None)] == [0, 0, 0]
    assert [ask(router, "a", cache_salt=salt).cached_tokens for salt in ("", "mine", "mine")] == [592, 0, 592]
    assert call(f"{router.url}/v1/completions", {"prompt": "x", "cache_salt": ["s"]}, key_of("a")).status == 400


@pytest.mark.parametrize("kind", ["vllm", "sglang"])
@pytest.mark.parametrize("api", ["chat", "messages", "responses"])
def test_every_api_carries_the_salt(host, tmp_path, kind, api):
    worker = ScriptedWorker(host, kind)
    router = host.router(direct=[worker], teams=teams_file(tmp_path, "a", "b"))
    for team in "aba":
        AgentThread("same", api, key_of(team)).ask(router.url)
    assert [seen.cached_tokens > 0 for seen in worker.turns] == [False, False, True]


def test_one_session_name_is_two_sessions_even_in_one_cache_group(host, tmp_path):
    worker = host.timed_worker()
    router = host.router(direct=[worker], teams=teams_file(tmp_path, a=GROUPED, b=GROUPED))
    ask(router, "a", session="s")
    (name,) = call(f"{worker.url}/kv/sessions").json["resident_tokens"]
    for guess in ("s", name):
        ask(router, "b", [*SECRET, 1], session=guess)
    assert len(call(f"{worker.url}/kv/sessions").json["resident_tokens"]) == 3
    assert router.core.conversations.get(name).turns == 1


def test_a_stored_response_is_its_teams_alone_on_any_router(host, tmp_path):
    worker = ScriptedWorker(host)
    options = {"direct": [worker], "teams": teams_file(tmp_path, a=GROUPED, b=GROUPED)}
    first = host.router(**options)
    stored = call(f"{first.url}/v1/responses", {"input": "x", "request_id": "resp_mine"}, key_of("a")).json["id"]
    assert stored != "resp_mine"
    for router in (first, host.router(**options)):
        for team, status in (("b", 404), ("a", 200)):
            calls_before = len(worker.turns + worker.other_calls)
            url = f"{router.url}/v1/responses"
            replies = [
                call(url, {"input": "y", "previous_response_id": stored}, key_of(team)),
                call(f"{url}/{stored}", None, key_of(team)),
                call(f"{url}/{stored}", None, key_of(team), "DELETE"),
                call(f"{url}/{stored}/cancel", b"", key_of(team)),
            ]
            assert {reply.status for reply in replies} == {status}
            assert (len(worker.turns + worker.other_calls) > calls_before) == (team == "a")


def test_only_the_answering_leg_stores_under_the_responses_id(host, tmp_path):
    pages = {"/version": fixed({"version": "0.33.0"})}
    prefill = engine(host, "vllm", {"kv_transfer_params": {"remote_host": "p"}}, pages=pages)
    decode = engine(host, "vllm", pages=pages)
    router = host.router([prefill], [decode], mechanism="pd-disaggregation", teams=teams_file(tmp_path, "a", "b"))
    assert call(f"{router.url}/v1/responses", {"input": "x"}, key_of("a")).status == 200
    assert ["request_id" in each.bodies[0] for each in (prefill, decode)] == [False, True]
    assert prefill.bodies[0]["cache_salt"] == decode.bodies[0]["cache_salt"]


def test_a_route_that_cannot_keep_caches_apart_is_refused_unless_all_share_one(host, tmp_path):
    def embed(worker, **teams):
        router = host.router(direct=[worker], teams=teams_file(tmp_path, **teams))
        return call(f"{router.url}/v1/embeddings", {"input": "x"}, key_of("a"))

    sglang = ScriptedWorker(host, "sglang")
    refused = embed(sglang, a={}, b={})
    assert (refused.status, "caches apart" in refused.json["error"]["message"]) == (403, True)
    assert embed(sglang, a=GROUPED, b=GROUPED).status == 200
    vllm = engine(host, "vllm", pages={"/version": fixed({"version": "0.36.0"})})
    assert (embed(vllm, a={}, b={}).status, "cache_salt" in vllm.bodies[0]) == (200, True)


@pytest.mark.parametrize(
    ("kind", "told"),
    [
        ("vllm", {"version": "0.9.2"}),
        ("vllm", {"version": "dev"}),
        ("sglang", {"version": "0.5.23"}),
        ("sglang", {"frontend": "rust"}),
    ],
)
def test_an_engine_that_may_ignore_the_salt_is_refused_unless_all_share_one_cache(host, tmp_path, kind, told):
    options = {"direct": [ScriptedWorker(host, kind, **told)], "admin_key": "admin", "health_interval_s": 0.05}
    with pytest.raises(UsageError, match="not known to keep teams' caches apart"):
        host.router(**options, teams=teams_file(tmp_path, "a", "b"))
    router = host.router(**options, teams=teams_file(tmp_path, a=GROUPED, b=GROUPED))
    ask(router, "a", "x")
    teams_file(tmp_path, "a", "b")
    eventually(lambda: states(router.url, ADMIN) == {"direct-0": "down"})


def test_usage_is_counted_by_team(host, tmp_path):
    marked = '<b>"b"</b>'
    router = host.router(direct=[host.timed_worker()], teams=teams_file(tmp_path, "a", marked), admin_key="admin")
    for team in ("a", "a", marked):
        ask(router, team)
    assert_idle(router)
    for team, counts in (("a", [1200, 592, 8]), (marked, [600, 0, 4])):
        kinds = ("prompt", "cached", "output")
        assert [metric(router.url, "warmturn_team_tokens_total", team=team, kind=kind) for kind in kinds] == counts
    assert metric(router.url, "warmturn_team_requests_total", team="a", outcome="ok") == 2


def test_a_flood_takes_neither_all_places_nor_all_the_queue(host, tmp_path):
    limits = {"max_concurrent_requests": 8, "max_queued_requests": 4}
    router = host.router(
        direct=[host.timed_worker()], teams=teams_file(tmp_path, "a", "b"), admin_key="admin", **limits
    )
    with ExitStack() as uploads:

        def stall(team, count):
            for _ in range(count):
                headers = key_of(team) | {"Content-Length": "2"}
                connection = uploads.enter_context(closing(send(f"{router.url}/v1/completions", b"{", headers)))
            return connection

        stall("a", 12)
        eventually(lambda: metric(router.url, "warmturn_team_turned_away_total", team="a") == 3)
        assert (metric(router.url, "warmturn_team_open_requests", team="a"), router.limits.queued_count) == (6, 3)
        ask(router, "b")
        held = stall("b", 2)
        eventually(lambda: router.limits.requests.taken == 8)
        queued = uploads.enter_context(closing(send(f"{router.url}/v1/completions", {"prompt": "x"}, key_of("b"))))
        eventually(lambda: router.limits.queued_count == 4)
        held.close()
        assert queued.getresponse().status == 200
    assert_idle(router)


def test_a_fleet_that_one_team_has_filled_admits_another_up_to_its_share(host, tmp_path, monkeypatch):
    def admitted(share):
        teams = teams_file(tmp_path, "a", b={"share": share})
        router = host.router(direct=[host.timed_worker(max_cache_tokens=4096)], teams=teams, admin_key="admin")
        resident, *_ = fill(router.url, lambda name: turn(name, 512), key_of("a"))
        url = f"{router.url}/v1/completions"
        refusals = partial(metric, router.url, "warmturn_team_requests_total", team="a", outcome="gate-refused")
        before = refusals()
        assert call(url, turn("late", 512), key_of("a") | NO_WAIT | {"x-session-id": "late"}).status == 503
        assert refusals() == before + 1
        # Another team's session is no way past the gate.
        headers = key_of("b") | NO_WAIT | {"x-parent-session-id": resident}
        return sum(call(url, turn(name, 512), headers | {"x-session-id": name}).status == 200 for name in "wxyz")

    keep_residents(monkeypatch)
    assert (admitted(share=0.01), admitted(share=10)) == (1, 4)


def test_a_swapped_secret_is_followed_and_a_bad_one_keeps_the_old_keys(host, tmp_path, caplog):
    def publish(version):
        (tmp_path / "..next").symlink_to(version.parent)
        (tmp_path / "..next").replace(tmp_path / "..data")

    def errors():
        return [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR]

    publish(teams_file(tmp_path / "1", "a", "b"))
    (tmp_path / "teams.toml").symlink_to("..data/teams.toml")
    router = host.router(direct=[host.timed_worker()], teams=tmp_path / "teams.toml")
    ask(router, "a")
    publish(teams_file(tmp_path / "2", "c", a={"keys": ["key-new"]}))
    eventually(lambda: [status_of(router, team) for team in ("a", "b", "c")] == [401, 401, 200])
    assert ask(router, "new").cached_tokens == 592

    publish(teams_file(tmp_path / "3", d={"share": 0}))
    eventually(errors)
    (tmp_path / "..data").unlink()
    eventually(lambda: len(errors()) > 1)
    assert [status_of(router, team) for team in "cd"] == [200, 401]
    publish(teams_file(tmp_path / "4", "d"))
    eventually(lambda: status_of(router, "d") == 200)
    bad, missing = errors()
    assert "teams.toml, line 8: `share` must be" in bad
    assert missing.endswith("teams.toml: No such file or directory")


TEAM = '[[teams]]\nname = "a"\nkeys = ["hidden"]\n'


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "line 1: a teams file has 1 to"),
        ("format-version = 2\n" + TEAM, "line 1: `format-version` is 2"),
        (TEAM + "\n[[team]]\n", "line 5: the only fields here"),
        (TEAM + 'hidden = "a"\n', "line 4: the only fields here"),
        (TEAM + TEAM, "line 5: `name` is another team's too"),
        (TEAM + TEAM.replace('"a"', '"b"'), "line 6: one of `keys` is also a key of the team a"),
        (TEAM.replace("hidden", "admin"), "line 3: one of `keys` is also the admin key"),
        (TEAM.replace('["hidden"]', '"hidden"'), "line 3: `keys` must be a list"),
        (TEAM.replace("hidden", " "), "line 3: `keys` must be a list"),
        (TEAM.replace('name = "a"\n', ""), "line 1: `name` must be"),
        (TEAM + "share = nan\n", "line 4: `share` must be"),
        (TEAM + "share = true\n", "line 4: `share` must be"),
        (TEAM + 'cache_group = ""\n', "line 4: `cache-group` must be"),
        (TEAM.replace('"hidden"', "hidden"), "not valid TOML"),
    ],
)
def test_a_bad_file_gets_one_line_that_shows_no_key(tmp_path, text, cause):
    (tmp_path / "teams.toml").write_text(text)
    with pytest.raises(UsageError, match=cause) as raised:
        load_teams(tmp_path / "teams.toml", {"the admin key": "admin"})
    assert "hidden" not in str(raised.value)
    assert "\n" not in str(raised.value)
