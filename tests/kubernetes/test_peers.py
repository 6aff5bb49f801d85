"""Routers that find each other on a real API server."""

import pytest
from support.http import complete, eventually
from support.replicas import id_of, router_of, sessions_of, until_acquainted
from support.threads import metric

from warmturn.common.errors import UsageError
from warmturn.common.network import free_port

pytest.importorskip("warmturn.gateway.kubernetes.api_server", reason="needs the `kubernetes` extra")


def test_routers_follow_their_pods(host, namespace, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(namespace.kubeconfig()))
    options = {"direct": [host.timed_worker()], "admin_key": "admin"}
    ports = {"first": free_port(), "second": free_port()}
    first, second = (host.router(peer_selector="app=router", port=port, **options) for port in ports.values())
    assert router_of(complete(first.url, "x")) == id_of(first.url)
    for name, port in ports.items():
        namespace.add_pod(name, "127.0.0.1", {"http": port}, {"app": "router"}, is_ready=False)
    until_acquainted([first.url, second.url])

    session = next(sessions_of(second.url, first.url))
    namespace.relabel("second", {"app": "set-aside"})
    eventually(lambda: metric(first.url, "warmturn_routers_up") == metric(second.url, "warmturn_routers_up") == 1)
    assert {router_of(complete(each.url, "x", session=session)) for each in (first, second)} == {id_of(first.url)}

    with pytest.raises(UsageError, match="--peer-selector 'a==,' is not a label selector"):
        host.router(peer_selector="a==,", **options)
