"""A real kube-apiserver and etcd on loopback, with RBAC on. `make install-kubernetes` installs them, and helm."""

import http.client
import json
import os
import secrets
import shutil
import ssl
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import pytest
from support.http import eventually

from warmturn.common.network import free_port

CHART = Path(__file__).parents[2] / "deploy" / "chart"


def tool(name):
    folders = os.pathsep.join(filter(None, (os.environ.get("WARMTURN_KUBERNETES_TOOLS"), os.environ["PATH"])))
    return shutil.which(name, path=folders) or pytest.skip(f"needs {name}: run `make install-kubernetes`")


def environment_for(kubeconfig):
    """In which no other cluster can be found, and `warmturn` can."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("KUBE", "HELM_", "WARMTURN_"))}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return kept | {"KUBECONFIG": str(kubeconfig), "PATH": path}


def helm(*arguments, folder, kubeconfig=os.devnull):
    homes = {f"HELM_{kind}_HOME": str(folder / "helm") for kind in ("CACHE", "CONFIG", "DATA")}
    command = [tool("helm"), *map(str, arguments)]
    return subprocess.run(command, env=environment_for(kubeconfig) | homes, capture_output=True, text=True, timeout=120)


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self._etcd_url = f"http://127.0.0.1:{free_port()}"
        self._admin_token = secrets.token_hex(16)
        self._certificate = folder / "apiserver.crt"
        self._numbers = count()
        self._exits = ExitStack()

    def __enter__(self):
        programs = [tool(name) for name in ("etcd", "kube-apiserver", "openssl")]
        subprocess.run([programs[-1], "genrsa", "-out", self.folder / "accounts.key"], check=True, capture_output=True)
        (self.folder / "tokens.csv").write_text(f"{self._admin_token},admin,admin,system:masters\n")
        peer_url = f"http://127.0.0.1:{free_port()}"
        try:
            self._spawn(
                "etcd",
                f"--data-dir={self.folder / 'etcd'}",
                f"--listen-client-urls={self._etcd_url}",
                f"--advertise-client-urls={self._etcd_url}",
                f"--listen-peer-urls={peer_url}",
                f"--initial-advertise-peer-urls={peer_url}",
                f"--initial-cluster=default={peer_url}",
            )
            self._start_api_server()
        except BaseException:
            self._exits.close()
            raise
        return self

    def __exit__(self, *exception):
        self._exits.close()

    def _start_api_server(self):
        self._api_server = self._spawn(
            "kube-apiserver",
            f"--etcd-servers={self._etcd_url}",
            f"--cert-dir={self.folder}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={self.port}",
            # It would refuse to list a loopback address as its own.
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            "--authorization-mode=RBAC",
            f"--token-auth-file={self.folder / 'tokens.csv'}",
            "--service-account-issuer=https://cluster.invalid",
            f"--service-account-key-file={self.folder / 'accounts.key'}",
            f"--service-account-signing-key-file={self.folder / 'accounts.key'}",
        )
        eventually(self._is_ready, 120, 0.1)

    @contextmanager
    def out_of_reach(self):
        """The API server is killed, and restarted afterwards. Meanwhile we alone have another, at another port."""
        usual_port = self.port
        self._restart_api_server(free_port())
        try:
            yield
        finally:
            self._restart_api_server(usual_port)

    def _restart_api_server(self, port):
        self._api_server.kill()
        self._api_server.wait()
        self.port = port
        self._start_api_server()

    def _spawn(self, name, *flags):
        with (self.folder / f"{name}.log").open("ab") as log:
            process = subprocess.Popen([tool(name), *flags], env={}, stdout=log, stderr=log)
        self._exits.enter_context(process)
        self._exits.callback(process.kill)
        return process

    def _is_ready(self):
        assert self._api_server.poll() is None, (self.folder / "kube-apiserver.log").read_text()[-2000:]
        with suppress(OSError):
            return self.ask("GET", "/readyz")[0] == 200

    def ask(self, method, path, body=None, token=None):
        """The status and the body."""
        tls = ssl.create_default_context(cafile=self._certificate)
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": f"Bearer {token or self._admin_token}", "Content-Type": kind}
        connection = http.client.HTTPSConnection("127.0.0.1", self.port, context=tls, timeout=30)
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            reply = connection.getresponse()
            return reply.status, reply.read()
        finally:
            connection.close()

    def call(self, method, path, body=None):
        status, content = self.ask(method, path, body)
        assert status < 300, content
        return json.loads(content)

    def kubeconfig(self, namespace, token=None, port=None):
        server = {"server": f"https://127.0.0.1:{port or self.port}", "certificate-authority": str(self._certificate)}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "own", "cluster": server}],
            "users": [{"name": "own", "user": {"token": token or self._admin_token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "own", "namespace": namespace}}],
            "current-context": "own",
        }
        path = self.folder / f"kubeconfig-{next(self._numbers)}"
        path.write_text(json.dumps(content))
        path.chmod(0o600)
        return path

    def new_namespace(self):
        name = f"test-{next(self._numbers)}"
        labels = {"pod-security.kubernetes.io/enforce": "baseline"}
        self.call("POST", "/api/v1/namespaces", {"metadata": {"name": name, "labels": labels}})
        namespace = Namespace(self, name)
        # No controller runs, which would make it.
        namespace.call("POST", "serviceaccounts", {"metadata": {"name": "default"}})
        return namespace


class Namespace:
    def __init__(self, cluster, name):
        self.cluster = cluster
        self.name = name

    def path(self, resource, group="v1"):
        return f"/{'api' if group == 'v1' else 'apis'}/{group}/namespaces/{self.name}/{resource}"

    def call(self, method, resource, body=None, group="v1"):
        return self.cluster.call(method, self.path(resource, group), body)

    def token_of(self, account):
        return self.call("POST", f"serviceaccounts/{account}/token", {"spec": {}})["status"]["token"]

    def kubeconfig(self, account=None, port=None):
        return self.cluster.kubeconfig(self.name, account and self.token_of(account), port)

    def install(self, release, *flags):
        """The chart. An installed release is upgraded."""
        arguments = ["upgrade", "--install", release, CHART, "--set=image=warmturn:test", *flags]
        done = helm(*arguments, folder=self.cluster.folder, kubeconfig=self.kubeconfig())
        assert done.returncode == 0, done.stderr

    def create_pod(self, name, template):
        """On a node, a deleted pod stays until its kubelet has stopped it."""
        metadata = template["metadata"] | {"name": name}
        return self.call("POST", "pods", {"metadata": metadata, "spec": template["spec"] | {"nodeName": "node"}})

    def add_pod(self, name, address, ports, labels, is_ready=True):
        """One that stands for a server which the test runs itself."""
        declared = [{"name": each, "containerPort": port} for each, port in ports.items()]
        containers = [{"name": "main", "image": "none", "ports": declared}]
        self.create_pod(name, {"metadata": {"labels": labels}, "spec": {"containers": containers}})
        self.set_status(name, is_ready, podIP=address, podIPs=[{"ip": address}])

    def set_status(self, name, is_ready, **fields):
        status = {"phase": "Running", "conditions": [{"type": "Ready", "status": str(is_ready)}]}
        self.call("PATCH", f"pods/{name}/status", {"status": status | fields})

    def relabel(self, name, labels):
        self.call("PATCH", f"pods/{name}", {"metadata": {"labels": labels}})

    def delete_pod(self, name, at_once=False):
        self.call("DELETE", f"pods/{name}{'?gracePeriodSeconds=0' if at_once else ''}")
