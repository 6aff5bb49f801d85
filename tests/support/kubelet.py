"""A stand-in for the kubelet and the controllers. It runs a Deployment's containers as plain processes.

Images are not pulled: programs come from PATH. A volume is a folder, whose path takes the place of the mount's.
"""

import base64
import re
import subprocess
from contextlib import suppress

from support.cluster import environment_for
from support.http import call, eventually
from support.namespaces import NetworkHost

# For a router in `on_private_network`. It is beside the API server, which no worker needs.
BRIDGE_HOST = NetworkHost("10.9.0.1", [])
CLUSTER_DNS = {"WARMTURN_ROUTERS": f"{BRIDGE_HOST.address}:8000"}
_SHARED_MOUNTS = ("/tmp", "/dev/shm")


def expanded(text, variables):
    """By Kubernetes' rule: $$ is a dollar sign, and $(NAME) is left as it is unless that is set."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda found: variables.get(found[1], found[0]) if found[1] else "$", text)


class RunningPod:
    """`host` is a `NetworkHost`. `overrides` go over its environment, as for a name in the cluster's DNS."""

    def __init__(self, namespace, deployment, name, host, overrides=()):
        self.name = name
        self.host = host
        self._namespace = namespace
        self._overrides = dict(overrides)
        self._folder = namespace.cluster.folder / namespace.name / name
        self._folder.mkdir(parents=True)
        self.log_path = self._folder / "log"
        template = namespace.call("GET", f"deployments/{deployment}", group="apps/v1")["spec"]["template"]
        self._spec = namespace.create_pod(name, template)["spec"]
        (self._container,) = self._spec["containers"]
        self.url = f"http://{host.address}:{self._container['ports'][0]['containerPort']}"

    def __enter__(self):
        self._namespace.set_status(self.name, False, podIP=self.host.address, podIPs=[{"ip": self.host.address}])
        for container in self._spec.get("initContainers", ()):
            assert self._start(container).wait(60) == 0, self.log_path.read_text()
        self.process = self._start(self._container)
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(10)
        self.process.kill()
        self.process.wait()

    def passes(self, probe):
        assert self.process.poll() is None, self.log_path.read_text()[-3000:]
        with suppress(OSError):
            return call(self.url + self._container[probe]["httpGet"]["path"]).status == 200

    def until_started(self, timeout_s=120):
        eventually(lambda: self.passes("startupProbe"), timeout_s, 0.05)

    def until_ready(self, timeout_s=120):
        eventually(lambda: self.passes("readinessProbe"), timeout_s, 0.05)
        self._namespace.set_status(self.name, True)

    def start_pre_stop(self):
        return self._start(self._container, self._container["lifecycle"]["preStop"]["exec"]["command"])

    def _start(self, container, hook=None):
        variables = {}
        for each in container.get("env", ()):
            variables[each["name"]] = self._value_of(each, container, variables)
        words = [*container["command"], *container.get("args", ())]
        command = hook or [expanded(self._mounted(word, container), variables) for word in words]
        environment = environment_for(self._kubeconfig()) | variables | self._overrides
        with self.log_path.open("ab") as log:
            return subprocess.Popen([*self.host.prefix, *command], env=environment, stdout=log, stderr=log)

    def _kubeconfig(self):
        """With the pod's own service account, if it would have its token."""
        if self._spec.get("automountServiceAccountToken") is False:
            return self._folder / "no-kubeconfig"
        return self._namespace.kubeconfig(self._spec["serviceAccountName"])

    def _value_of(self, variable, container, earlier):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            return secret_data(self._namespace, secret["name"])[secret["key"]]
        if field := source.get("fieldRef"):
            return {"status.podIP": self.host.address, "metadata.name": self.name}[field["fieldPath"]]
        return expanded(self._mounted(variable.get("value", ""), container), earlier)

    def _mounted(self, text, container):
        for mount in container.get("volumeMounts", ()):
            if mount["mountPath"] in text and mount["mountPath"] not in _SHARED_MOUNTS:
                text = text.replace(mount["mountPath"], str(self._volume(mount["name"])))
        return text

    def _volume(self, name):
        folder = self._folder / name
        folder.mkdir(exist_ok=True)
        (volume,) = (each for each in self._spec["volumes"] if each["name"] == name)
        if secret := volume.get("secret"):
            for key, content in secret_data(self._namespace, secret["secretName"]).items():
                (folder / key).write_text(content)
        return folder


def secret_data(namespace, name):
    data = namespace.call("GET", f"secrets/{name}")["data"]
    return {key: base64.b64decode(value).decode() for key, value in data.items()}
