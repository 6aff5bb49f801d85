"""A router that follows pods on a real API server. The pods stand for timed workers in this process."""

import asyncio
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from select import select
from urllib.parse import urlsplit

import pytest
from support.cluster import environment_for
from support.http import call, complete, eventually, send
from support.processes import run

from warmturn.common.network import free_port
from warmturn.gateway.kubernetes import watcher

api_server = pytest.importorskip("warmturn.gateway.kubernetes.api_server", reason="needs the `kubernetes` extra")

OURS = {"app": "ours"}


@pytest.fixture
def router_in(host, monkeypatch):
    def started(kubeconfig, **options):
        monkeypatch.setenv("KUBECONFIG", str(kubeconfig))
        return host.router(selector="app=ours", **options)

    return started


def add(namespace, name, worker, role=None, **options):
    labels = OURS | ({"warmturn/role": role} if role else {})
    namespace.add_pod(name, "127.0.0.1", {"metrics": 1, "http": urlsplit(worker.url).port}, labels, **options)


def listed(router):
    return {each["name"]: each["state"] for each in call(f"{router.url}/workers").json["workers"]}


def until_listed(router, expected):
    with suppress(AssertionError):
        eventually(lambda: listed(router) == expected)
    assert listed(router) == expected


def test_readiness_labels_and_ends_are_obeyed_while_health_checks_pass(host, namespace, router_in):
    router = router_in(namespace.kubeconfig(), mechanism="pd-disaggregation")
    assert [call(router.url + path).status for path in ("/livez", "/readyz")] == [200, 503]
    add(namespace, "p", host.timed_worker(), "prefill")
    add(namespace, "d", host.timed_worker(), "decode", is_ready=False)
    until_listed(router, {"prefill-0": "up", "decode-0": "down"})
    namespace.set_status("d", True)
    until_listed(router, {"prefill-0": "up", "decode-0": "up"})
    assert complete(router.url, "x").route == "prefill"

    namespace.set_status("d", False)
    until_listed(router, {"prefill-0": "up", "decode-0": "down"})
    assert call(f"{router.url}/v1/completions", {"prompt": "x"}).status == 503
    namespace.relabel("p", {"warmturn/role": None})
    until_listed(router, {"direct-0": "up", "decode-0": "down"})
    namespace.relabel("p", {"app": "set-aside"})
    until_listed(router, {"decode-0": "down"})
    namespace.set_status("d", False, phase="Failed")
    until_listed(router, {})


def test_no_model_answers_for_that_of_a_pod_that_is_still_pending(host, namespace, router_in):
    def add_pending(name, annotations):
        spec = {"containers": [{"name": "main", "image": "none"}]}
        namespace.create_pod(name, {"metadata": {"labels": OURS, "annotations": annotations}, "spec": spec})

    def status(model):
        return call(f"{router.url}/v1/completions", {"model": model, "prompt": "x"}).status

    add(namespace, "a", host.timed_worker(served_model_name="a"))
    add_pending("named", {"warmturn/served-model-name": "org/b"})
    add_pending("nameless", {})
    router = router_in(namespace.kubeconfig(), model_alias=("*=a",))
    assert [status(model) for model in ("a", "org/b", "other")] == [200, 503, 503]
    namespace.delete_pod("nameless", at_once=True)
    eventually(lambda: status("other") == 200)
    assert status("org/b") == 503


def test_a_terminating_pod_finishes_its_answers_and_gets_no_more(host, namespace, router_in):
    add(namespace, "old", host.timed_worker(model_path="Qwen/Qwen3-8B", kv_cache_bytes="8GiB"))
    router = router_in(namespace.kubeconfig())
    connection = send(f"{router.url}/v1/completions", {"prompt": "x", "max_tokens": 30_000, "stream": True})
    stream = connection.getresponse()
    add(namespace, "new", host.timed_worker(model_path="Qwen/Qwen3-8B"))
    namespace.delete_pod("old")
    until_listed(router, {"direct-0": "draining", "direct-1": "up"})
    assert complete(router.url, "x").headers["x-warmturn-worker"] == "direct-1"
    assert b'warmturn_worker_pod{worker="direct-0",worker_pod="old"} 1.0' in call(f"{router.url}/metrics").content
    assert b"error" not in stream.read(20_000)
    connection.close()
    until_listed(router, {"direct-1": "up"})
    assert b'worker_pod="old"' not in call(f"{router.url}/metrics").content


def test_an_address_that_another_pod_takes_is_another_worker(host, namespace, router_in):
    worker = host.timed_worker()
    add(namespace, "a", worker)
    router = router_in(namespace.kubeconfig())
    until_listed(router, {"direct-0": "up"})
    # Its node is lost, and nothing has deleted it yet.
    namespace.set_status("a", False)
    until_listed(router, {"direct-0": "down"})
    add(namespace, "b", worker, "decode")
    until_listed(router, {"decode-0": "up"})
    namespace.delete_pod("a", at_once=True)
    namespace.delete_pod("b", at_once=True)
    add(namespace, "b", worker, "decode")
    until_listed(router, {"decode-1": "up"})


def test_ports_by_name_and_pods_that_cannot_be_workers(host, namespace, router_in, caplog, monkeypatch):
    monkeypatch.setattr(api_server, "_PAGE_PODS", 2)
    ports = [free_port() for _ in range(5)]
    namespace.add_pod("only-port", "127.0.0.1", {"any": ports[0]}, OURS)
    namespace.add_pod("p", "127.0.0.1", {"bootstrap": 7, "http": ports[1]}, OURS | {"warmturn/role": "prefill"})
    namespace.add_pod("tiered", "127.0.0.1", {"host-tier": 9, "http": ports[2]}, OURS)
    namespace.add_pod("typo", "127.0.0.1", {"http": ports[3]}, OURS | {"warmturn/role": "prefil"})
    namespace.add_pod("unnamed", "127.0.0.1", {"a": ports[4], "b": 2}, OURS)
    router = router_in(namespace.cluster.kubeconfig("default"), namespace=namespace.name)
    addresses = [server.address for server in router.registry.servers.values()]
    assert [(each.role, urlsplit(each.url).port, each.bootstrap_port, each.host_tier_port) for each in addresses] == [
        ("direct", ports[0], None, None),
        ("prefill", ports[1], 7, None),
        ("direct", ports[2], None, 9),
    ]
    namespace.delete_pod("p")
    eventually(lambda: len(listed(router)) == 2)
    assert [each for each in caplog.messages if "left out" in each] == [
        "the pod typo is left out: its label warmturn/role is 'prefil', and not one of prefill, decode, direct",
        "the pod unnamed is left out: it has no container port named http",
    ]


class Relay(socketserver.ThreadingTCPServer):
    """Its connections can be made to lose all that is sent, as after a firewall has forgotten them."""

    allow_reuse_address = daemon_threads = True
    era = 0

    def finish_request(self, client, address):
        era = self.era
        with socket.create_connection(("127.0.0.1", self.target_port)) as server, suppress(OSError):
            while True:
                sender, *_ = select([client, server] if era == self.era else [client], [], [])[0]
                content = sender.recv(65536)
                if not content and (sender is client or era == self.era):
                    return
                if era == self.era:
                    (server if sender is client else client).sendall(content)


@contextmanager
def relaying(port, target_port):
    with Relay(("127.0.0.1", port), None) as relay:
        relay.target_port = target_port
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        try:
            yield relay
        finally:
            relay.shutdown()


def test_an_absent_api_server_and_a_silent_watch(host, namespace, router_in, caplog, monkeypatch):
    monkeypatch.setattr(watcher, "ROUND_S", 3)
    monkeypatch.setattr(api_server, "_ANSWER_TIMEOUT_S", 1)
    port = free_port()
    add(namespace, "a", host.timed_worker())
    router = router_in(namespace.kubeconfig(port=port))
    assert listed(router) == {}
    assert sum("until Kubernetes answers" in each for each in caplog.messages) == 1
    with relaying(port, namespace.cluster.port) as relay:
        until_listed(router, {"direct-0": "up"})
        add(namespace, "b", host.timed_worker())
        until_listed(router, {"direct-0": "up", "direct-1": "up"})
        relay.era += 1
        namespace.delete_pod("a", at_once=True)
        until_listed(router, {"direct-1": "up"})
    assert any(each.endswith("it is silent") for each in caplog.messages)


def test_in_a_pod_its_own_token_and_namespace_are_read(tmp_path, monkeypatch):
    """Nothing is connected to."""
    for name in ("token", "ca.crt", "namespace"):
        (tmp_path / name).write_text(f"own-{name}")
    monkeypatch.setattr(api_server.config.incluster_config, "SERVICE_TOKEN_FILENAME", str(tmp_path / "token"))
    monkeypatch.setattr(api_server.config.incluster_config, "SERVICE_CERT_FILENAME", str(tmp_path / "ca.crt"))
    monkeypatch.setattr(api_server, "_OWN_NAMESPACE", tmp_path / "namespace")
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "cluster.invalid")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", "443")
    configuration = api_server.client.Configuration()
    assert asyncio.run(api_server._sign_in(configuration)) == "own-namespace"
    assert (configuration.host, configuration.api_key["BearerToken"]) == (
        "https://cluster.invalid:443",
        "Bearer own-token",
    )


def grant(namespace, *verbs):
    rbac, named = "rbac.authorization.k8s.io", {"metadata": {"name": "own"}}
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": verbs}]
    namespace.call("POST", "roles", named | {"rules": rules}, group=f"{rbac}/v1")
    role = {"apiGroup": rbac, "kind": "Role", "name": "own"}
    subjects = [{"kind": "ServiceAccount", "name": "default", "namespace": namespace.name}]
    namespace.call("POST", "rolebindings", named | {"roleRef": role, "subjects": subjects}, group=f"{rbac}/v1")
    token = namespace.token_of("default")
    eventually(lambda: namespace.cluster.ask("GET", namespace.path("pods"), token=token)[0] == 200)


def broken(kubeconfig, old, new):
    kubeconfig.write_text(kubeconfig.read_text().replace(old, new))
    return kubeconfig


@pytest.mark.parametrize(
    ("selector", "kubeconfig_in", "cause"),
    [
        ("app in (a", lambda each: each.kubeconfig(), "--selector 'app in (a' is not a label selector: "),
        ("a=b", lambda each: each.kubeconfig("default"), 'cannot list resource "pods"'),
        ("a=b", lambda each: grant(each, "list") or each.kubeconfig("default"), 'cannot watch resource "pods"'),
        ("a=b", lambda each: each.cluster.kubeconfig(each.name, "sk-wrong"), "does not accept our credentials"),
        ("a=b", lambda each: broken(each.kubeconfig(), "certificate-authority", "other"), "is not trusted"),
        ("a=b", lambda each: broken(each.cluster.kubeconfig("a", "sk-x"), '"sk-x"', '"sk-x"]'), "cannot be used"),
        ("a=b", lambda each: each.cluster.folder / "missing", "missing does not exist"),
    ],
)
def test_a_refusal_at_the_start_is_one_line(namespace, selector, kubeconfig_in, cause):
    done = run("route", "--selector", selector, "--port=0", env=environment_for(kubeconfig_in(namespace)))
    assert (done.returncode, done.stderr.count("\n"), "sk-" in done.stderr) == (2, 1, False), done.stderr
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--selector=a=b"], "install warmturn with its `kubernetes` extra"),
        (["--selector= "], "--selector is empty"),
        (["--selector=a=b", "--namespace=a/b"], "--namespace takes a namespace's name"),
        (["--namespace=a", "--direct-url=http://127.0.0.1:1"], "--namespace needs --selector"),
        (["--selector=a=b", "--direct-url=http://127.0.0.1:1"], "--direct-url does not go with --selector"),
        (["--selector=a=b", "--follow-dns"], "--follow-dns does not go with --selector"),
    ],
)
def test_bad_flags_and_a_missing_extra_are_one_line(tmp_path, flags, cause):
    script = "import sys; sys.modules['kubernetes_asyncio'] = None; from warmturn.cli.main import main; main()"
    command = [sys.executable, "-c", script, "route", "--port=0", *flags]
    done = subprocess.run(command, env=environment_for(tmp_path / "none"), capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr.count("\n"), cause in done.stderr) == (2, 1, True), done.stderr
