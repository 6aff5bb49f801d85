"""The status page."""

from base64 import b64encode
from contextlib import ExitStack, closing
from html.parser import HTMLParser
from types import SimpleNamespace

import pytest
from support.browsers import dumped_page
from support.full_fleets import fill, keep_residents, turn
from support.gateways import ADMIN
from support.http import call, eventually, send
from support.teams import teams_file

from warmturn.common.network import free_port

SESSION = '<img src=x onerror="document.title=1">/{{ 7 * 7 }}'
TEAM = "</td><script>document.title=2</script>"
KEY = {"Authorization": "Bearer team-key"}


class ParsedPage(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = set()
        self.rows = []
        self.text = ""
        self._is_in_cell = False
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "tr":
            self.rows.append([])
        elif tag == "td":
            self.rows[-1].append("")
            self._is_in_cell = True

    def handle_endtag(self, tag):
        self._is_in_cell = self._is_in_cell and tag != "td"

    def handle_data(self, data):
        self.text += data
        if self._is_in_cell:
            self.rows[-1][-1] += data

    def row(self, first):
        (row,) = (row for row in self.rows if row[:1] == [first])
        return [cell.strip() for cell in row]


def password(given):
    return {"Authorization": f"Basic {b64encode(f'anyone:{given}'.encode()).decode()}"}


def test_in_a_browser_it_shows_who_waits_and_names_stay_text(host, tmp_path, monkeypatch):
    keep_residents(monkeypatch)
    worker = host.timed_worker(max_cache_tokens=4096)
    absent = SimpleNamespace(url=f"http://127.0.0.1:{free_port()}")
    absent_router = f"http://127.0.0.1:{free_port()}"
    port = free_port()
    teams = teams_file(tmp_path, **{TEAM: {"keys": ["team-key"]}})
    peers = (f"http://127.0.0.1:{port}", absent_router)
    router = host.router(direct=[worker, absent], teams=teams, admin_key="ad:min", port=port, peer_url=peers)
    residents = fill(router.url, lambda name: turn(name, 512), KEY)
    with ExitStack() as held:
        for name in (SESSION, ""):
            held.enter_context(
                closing(send(f"{router.url}/v1/completions", turn("new", 512), KEY | {"x-session-id": name}))
            )
        eventually(lambda: router.gating.held_count == 2)
        page = ParsedPage(dumped_page(f"http://anyone:ad%3Amin@127.0.0.1:{port}/status", tmp_path / "profile"))

    assert page.tags.isdisjoint({"script", "img", "form", "a"})
    assert page.row(SESSION)[1:4] == [TEAM, "new, in line", "512"]
    assert page.row("no id")[1] == TEAM
    live_share = f"{513 * len(residents) / 4096:.0%}"
    assert page.row("direct-0")[1:] == [worker.url, "up", "0", "0", str(len(residents)), "4,096", live_share]
    assert page.row("direct-1")[1] == absent.url
    assert page.row(router.url)[2] == "this one"
    assert page.row(absent_router)[2].startswith("down: it takes no connection")
    assert "warmturn status" in page.text and "Cache in use" in page.text
    assert "The nearest bound is cache" in page.text


def test_it_needs_the_admin_key_and_a_browsers_password_opens_nothing_else(host):
    router = host.router(direct=[host.timed_worker()], api_key="team-key", admin_key="admin", gate=False)
    wrong = ({}, KEY, password("team-key"), password(""), {"Authorization": "Basic é"}, {"Authorization": "Basic a"})
    for offered in wrong:
        reply = call(f"{router.url}/status", None, offered)
        assert (reply.status, reply.headers["WWW-Authenticate"][:6]) == (401, "Basic ")
    assert [call(f"{router.url}/status", None, offered).status for offered in (ADMIN, password("admin"))] == [200, 200]
    assert call(f"{router.url}/status", b"", ADMIN).status == 405
    assert call(f"{router.url}/workers/direct-0/drain", b"", password("admin")).status == 403
    assert call(f"{host.router(direct=[host.timed_worker()]).url}/status").status == 403


@pytest.mark.parametrize("has_worker", [True, False])
def test_it_opens_before_any_turn(host, has_worker):
    router = host.router(direct=[host.timed_worker()] * has_worker, admin_key="admin")
    text = ParsedPage(call(f"{router.url}/status", None, ADMIN).content.decode()).text
    assert ("Demand is 0%" if has_worker else "No worker has answered") in text
