"""Real engines with the chart's commands, each at an address of its own, behind the chart's router."""

from contextlib import ExitStack

import pytest
from support.cluster import Cluster
from support.engines import fleet_flags
from support.gateways import states
from support.http import call, complete, eventually
from support.kubelet import BRIDGE_HOST, RunningPod, secret_data
from support.namespaces import on_private_network
from support.processes import run

from warmturn.wire.prometheus import MetricsPage

pytest.importorskip("kubernetes_asyncio", reason="needs the `kubernetes` extra")


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(("kind", "roles"), [("auto", ("prefill", "decode")), ("sglang", ("direct",))])
def test_a_turn_on_pods(tmp_path, kind, roles):
    flags = [*fleet_flags(kind, is_pair=len(roles) == 2), "--served-model-name=m"]
    flags += ["--mechanism=pd-disaggregation"] if "prefill" in roles else []
    values = tmp_path / "values.yaml"
    values.write_text(run("print-values", *flags).stdout)

    def work(hosts):
        with Cluster(tmp_path) as cluster, ExitStack() as stack:
            namespace = cluster.new_namespace()
            namespace.install("r", "-f", values)
            keys = secret_data(namespace, "r-keys")
            router = stack.enter_context(RunningPod(namespace, "r-router", "router", BRIDGE_HOST))
            pods = [stack.enter_context(RunningPod(namespace, f"r-m-{each}", each, hosts[each])) for each in roles]
            for pod in (*pods, router):
                pod.until_ready(900)
            eventually(
                lambda: states(router.url, {"x-api-key": keys["admin-key"]}) == {f"{each}-0": "up" for each in roles}
            )
            assert complete(router.url, [7] * 600, headers={"x-api-key": keys["api-key"]}).route == roles[0]
            assert call(f"{pods[-1].url}/tokenize", {"prompt": "x"}).status == 401
            if "decode" in roles:
                eventually(lambda: pulled_bytes(pods[-1]) > 0)

    on_private_network(roles, work)


def pulled_bytes(pod):
    return MetricsPage(call(f"{pod.url}/metrics").content).total("vllm:warmturn_pulled_bytes_total")
