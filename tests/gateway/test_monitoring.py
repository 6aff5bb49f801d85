"""The metrics, and the dashboard and the alert rules on a real Prometheus."""

import json
import re
import shutil
import subprocess
from contextlib import suppress
from itertools import count
from math import isfinite
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml
from support.gateways import assert_idle
from support.http import call, complete, eventually
from support.replicas import KEY, hosted_routers
from support.scripted import ScriptedWorker
from support.teams import teams_file
from support.threads import AgentThread, metric

from warmturn.common.network import free_port

MONITORING = Path(__file__).parents[2] / "deploy" / "monitoring"
DASHBOARD = json.loads((MONITORING / "dashboard.json").read_text())
(GROUP,) = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
PROMPT = list(range(1000, 1800))


def test_tpot_is_of_streamed_answers_and_leaves_the_prefill_out(host):
    router = host.router(direct=[ScriptedWorker(host, prefill_s=0.5, token_s=0.02)])
    AgentThread("whole", stream=False).ask(router.url)
    AgentThread("streamed").ask(router.url)
    assert_idle(router)
    assert metric(router.url, "warmturn_time_per_output_token_seconds_count") == 1
    output_tokens = metric(router.url, "warmturn_tokens_total", kind="output") / 2
    tpot_s = metric(router.url, "warmturn_time_per_output_token_seconds_sum")
    assert 0.01 < tpot_s < 0.02 + 0.5 / (output_tokens - 1)


def test_a_cache_that_was_emptied_unseen_shows_as_missed_tokens(host):
    worker = host.timed_worker(max_cache_tokens=8000)
    router = host.router(direct=[worker], health_interval_s=600)

    def hits():
        assert_idle(router)
        return [metric(router.url, "warmturn_hit_tokens_total", kind=kind) for kind in ("believed", "real", "missed")]

    complete(router.url, PROMPT, 1, "s")
    complete(router.url, [*PROMPT, *PROMPT], 1, "s")
    assert hits() == pytest.approx([800, 800, 0], abs=2)
    assert metric(router.url, "warmturn_worker_cache_tokens") == 8000
    assert metric(router.url, "warmturn_worker_cache_fill") == 1601 / 8000
    assert call(f"{worker.url}/reset_prefix_cache", b"").json["success"]
    complete(router.url, [*PROMPT, *PROMPT, *PROMPT], 1, "s")
    assert hits() == pytest.approx([2400, 800, 1600], abs=4)


class Prometheus:
    def __init__(self, url):
        self.url = url

    def get(self, path, **query):
        reply = call(f"{self.url}/api/v1/{path}?{urlencode(query)}")
        assert reply.status == 200, reply.content
        return reply.json["data"]

    def has_data(self, expression):
        values = [float(series["value"][1]) for series in self.get("query", query=expression)["result"]]
        return bool(values) and all(map(isfinite, values))

    def rules(self):
        return [rule for group in self.get("rules")["groups"] for rule in group["rules"]]

    def alerts(self):
        return {alert["labels"]["alertname"]: alert["annotations"]["summary"] for alert in self.get("alerts")["alerts"]}


@pytest.fixture
def prometheus_of(tmp_path):
    program = shutil.which("prometheus") or pytest.skip("needs Prometheus")
    processes = []

    def started(routers):
        scrape = {"job_name": "routers", "static_configs": [{"targets": [each.url[7:] for each in routers]}]}
        scrape["authorization"] = {"credentials": "scraper"}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(MONITORING / "alerts.yaml")],
            "scrape_configs": [scrape],
        }
        (tmp_path / "prometheus.yaml").write_text(json.dumps(config))
        address = f"127.0.0.1:{free_port()}"
        command = [
            program,
            "--config.file=prometheus.yaml",
            "--storage.tsdb.path=data",
            f"--web.listen-address={address}",
        ]
        processes.append(subprocess.Popen(command, cwd=tmp_path))

        def is_ready():
            assert processes[-1].poll() is None, "it refuses the rules"
            with suppress(OSError):
                return call(f"http://{address}/-/ready").status == 200

        eventually(is_ready, 60, 0.1)
        return Prometheus(f"http://{address}")

    yield started
    for process in processes:
        process.kill()
        process.wait()


def dashboard_queries():
    variables = {f"${each['name']}": each["allValue"] for each in DASHBOARD["templating"]["list"] if "allValue" in each}
    variables["$__rate_interval"] = "1m"
    expressions = [target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", ())]
    expressions += [each["query"].partition("(")[2].rpartition(",")[0] for each in DASHBOARD["templating"]["list"][1:]]
    return {re.sub(r"\$\w+", lambda found: variables[found[0]], each) for each in expressions}


def test_on_a_real_prometheus_every_query_has_data_and_alerts_rise(host, tmp_path, prometheus_of):
    workers = [ScriptedWorker(host), ScriptedWorker(host)]
    teams = teams_file(tmp_path, "a")
    routers = hosted_routers(host, 2, workers, teams=teams, metrics_key="scraper", health_interval_s=0.2)
    prometheus = prometheus_of(routers)
    # As rates need two scrapes with turns between them.
    unanswered = dashboard_queries()
    selectors = {each for rule in GROUP["rules"] for each in re.findall(r"warmturn_\w+(?:{.*?})?", rule["expr"])}
    failures = {each for each in selectors if '"failed"' in each}
    unanswered |= selectors - failures
    assert len(unanswered) > 30
    numbers = count()

    def serve():
        thread = AgentThread(name := f"s{next(numbers)}", headers=KEY | {"x-session-id": name})
        return [thread.ask(router.url).status for router in routers]

    def has_all_data():
        assert serve() == [200, 200]
        unanswered.difference_update([each for each in unanswered if prometheus.has_data(each)])
        return not unanswered

    with suppress(AssertionError):
        eventually(has_all_data, 60, 0.5)
    assert not unanswered
    eventually(lambda: [rule["health"] for rule in prometheus.rules()] == ["ok"] * len(GROUP["rules"]))
    assert not prometheus.alerts().keys() - {"WarmturnSlowOutput", "WarmturnSlowFirstTokens"}

    for worker in workers:
        worker.fault = 500
    eventually(lambda: serve() and "WarmturnAttemptsFail" in prometheus.alerts(), 60, 0.2)
    assert all(map(prometheus.has_data, failures))
    for stopped in (*workers, routers[0]):
        stopped.stop()
    expected = {"WarmturnNoWorker", "WarmturnWorkerDown", "WarmturnRouterDown"}
    eventually(lambda: expected <= prometheus.alerts().keys(), 60, 0.2)
    assert prometheus.alerts()["WarmturnRouterDown"].startswith("1 router(s)")
