"""The chart's own router and workers, each with its rendered command, its keys and its service account."""

from contextlib import ExitStack

import pytest
from support.cluster import Cluster
from support.gateways import states
from support.http import call, complete, eventually, send
from support.kubelet import BRIDGE_HOST, CLUSTER_DNS, RunningPod, secret_data
from support.namespaces import on_private_network

pytest.importorskip("kubernetes_asyncio", reason="needs the `kubernetes` extra")

TEAM_KEY = "the-search-teams-key"
TEAMS = f'[[teams]]\nname = "search"\nkeys = ["{TEAM_KEY}"]\n'
LARGE = "Qwen/Qwen3-8B"


@pytest.mark.slow
def test_two_models_serve_through_a_lost_api_server_and_a_deletion(tmp_path, values_of):
    large = values_of("--engine=timed", f"--model-path={LARGE}", "--served-model-name=large", "--kv-cache-bytes=8GiB")
    small = values_of("--engine=timed", "--served-model-name=small", "--direct-workers=1")
    alias = '--set-json=router.modelAliases=[{"pattern": "claude-*", "model": "small"}]'

    def work(hosts):
        with Cluster(tmp_path) as cluster, ExitStack() as stack:
            namespace = cluster.new_namespace()
            namespace.call("POST", "secrets", {"metadata": {"name": "teams"}, "stringData": {"teams.toml": TEAMS}})
            namespace.install("r", "-f", large, "-f", small, alias, "--set=keys.teamsSecretName=teams")
            secrets = secret_data(namespace, "r-keys")
            client, admin = ({"x-api-key": secrets[name]} for name in ("api-key", "admin-key"))
            scraper = {"Authorization": f"Bearer {secrets['metrics-key']}"}
            router = stack.enter_context(RunningPod(namespace, "r-router", "router", BRIDGE_HOST))
            router.until_started()
            assert (router.passes("livenessProbe"), router.passes("readinessProbe")) == (True, False)
            pods = {}
            for name, host in hosts.items():
                pods[name] = stack.enter_context(RunningPod(namespace, f"r-{name}", name, host, CLUSTER_DNS))
            for pod in pods.values():
                pod.until_ready()
            eventually(lambda: states(router.url, admin) == dict.fromkeys(("prefill-0", "decode-0", "direct-0"), "up"))
            assert router.passes("readinessProbe")
            eventually(lambda: b"warmturn_routers_up 1.0" in call(f"{router.url}/metrics", None, scraper).content)
            assert [call(f"{each.url}/v1/models").status for each in (router, pods["small-direct"])] == [401, 401]
            assert complete(router.url, "x", headers={"x-api-key": TEAM_KEY}, model="claude-x").json["model"] == "small"
            page = call(f"{router.url}/metrics", None, scraper).content.decode()
            assert ('warmturn_gate_demand{model="large"}' in page, 'team="search"' in page) == (True, True)
            assert [call(f"{router.url}/metrics", None, headers).status for headers in (None, client)] == [401, 401]

            with cluster.out_of_reach():
                namespace.delete_pod("small-direct", at_once=True)
                assert complete(router.url, "x", headers=client, model="small").route == "direct"
                assert complete(router.url, [7] * 20_000, headers=client, model="large").status == 200
            eventually(lambda: states(router.url, admin) == {"prefill-0": "up", "decode-0": "up"})

            body = {"model": "large", "prompt": "x", "max_tokens": 500, "stream": True}
            stream = send(f"{router.url}/v1/completions", body, client).getresponse()
            namespace.delete_pod("large-decode")
            assert pods["large-decode"].start_pre_stop().wait(60) == 0
            pods["large-decode"].process.kill()
            assert b'"finish_reason":"length"' in stream.read()
            assert states(router.url, admin) == {"prefill-0": "up"}
        assert not any(secret in router.log_path.read_text() for secret in secrets.values())

    on_private_network(["large-prefill", "large-decode", "small-direct"], work)
