"""Several routers in front of the same workers."""

import os
from contextlib import ExitStack, closing
from itertools import count

from support.http import call, eventually, send
from support.processes import running, wait_until_up
from support.threads import PATHS, metric, prose

from warmturn.common.network import free_port

# Routers with no teams ignore it.
KEY = {"Authorization": "Bearer key-a"}


def router_of(reply):
    return reply.headers["x-warmturn-router"]


def id_of(url):
    return router_of(call(f"{url}/livez"))


def until_acquainted(urls):
    """Each forwards to all of the others."""

    def served_by(url):
        # A request with no prompt reaches no worker.
        replies = (call(f"{url}/v1/completions", b"[]", {"x-session-id": f"hello-{n}", **KEY}) for n in range(40))
        return set(map(router_of, replies))

    ids = set(map(id_of, urls))
    eventually(lambda: all(served_by(url) == ids for url in urls), interval_s=0.1)


def sessions_of(owner_url, asked_url):
    """Names of sessions that a router owns."""
    owner = id_of(owner_url)
    for name in (f"session-{owner}-{number}" for number in count()):
        if router_of(call(f"{asked_url}/v1/completions", b"[]", {"x-session-id": name, **KEY})) == owner:
            yield name


class RouterProcesses(ExitStack):
    """Each lists the workers in its own order, and so has its own names for them."""

    def __init__(self, count, workers, *flags):
        super().__init__()
        self.ports = [free_port() for _ in range(count)]
        self.urls = [f"http://127.0.0.1:{port}" for port in self.ports]
        self.processes = {}
        self._workers = [worker.url for worker in workers]
        self._flags = flags

    def start(self, *indices):
        for index in indices or range(len(self.urls)):
            first = index % len(self._workers)
            flags = [f"--direct-url={url}" for url in self._workers[first:] + self._workers[:first]]
            flags += [f"--peer-url={url}" for url in self.urls]
            environment = os.environ | {"WARMTURN_ADMIN_KEY": "admin"}
            command = running("route", "--port", self.ports[index], *flags, *self._flags, env=environment)
            self.processes[index] = self.enter_context(command)
        for index, process in self.processes.items():
            wait_until_up(process, self.ports[index])
        until_acquainted([self.urls[index] for index in self.processes])
        return self

    def kill(self, index):
        process = self.processes.pop(index)
        process.kill()
        process.wait()

    def __exit__(self, *exception):
        for process in self.processes.values():
            process.kill()
        return super().__exit__(*exception)


def open_stream(url, session):
    """Closing it is a disconnect."""
    body = {"messages": [{"role": "user", "content": prose(session, 2_000)}], "stream": True}
    return closing(send(url + PATHS["chat"], body, KEY | {"x-session-id": session}))


def hosted_routers(host, count, workers, **options):
    """In this process."""
    ports = [free_port() for _ in range(count)]
    urls = tuple(f"http://127.0.0.1:{port}" for port in ports)
    routers = [host.router(direct=workers, port=port, peer_url=urls, admin_key="admin", **options) for port in ports]
    eventually(lambda: all(metric(url, "warmturn_routers_up") == count for url in urls))
    until_acquainted(urls)
    return routers
