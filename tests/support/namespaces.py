"""Hosts as network namespaces on one bridge, apart from this machine's own network."""

import ctypes
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import pytest
from support.http import eventually

_NEW_NETWORK = 0x40000000
_IP = shutil.which("ip", path=os.environ["PATH"] + ":/usr/sbin:/sbin")


@dataclass
class NetworkHost:
    address: str
    # Put before a command to run it there.
    prefix: list
    cable: str | None = None

    def set_link(self, state):
        _ip(f"link set {self.cable} {state}")


def on_private_network(names, work):
    """Calls `work` with a host for each name, on a thread whose own threads and children are on the bridge too."""

    def inside():
        if not _IP or ctypes.CDLL(None).unshare(_NEW_NETWORK):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for command in (
            "link set lo up",
            "link add hub type bridge",
            "addr add 10.9.0.1/24 dev hub",
            "link set hub up",
        ):
            _ip(command)
        with ExitStack() as stack:
            return work({name: _plug_in(stack, number) for number, name in enumerate(names, 2)})

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(inside).result()


def _plug_in(stack, number):
    keeper = stack.enter_context(subprocess.Popen(["unshare", "--net", "cat"], stdin=subprocess.PIPE))
    eventually(lambda: Path(f"/proc/{keeper.pid}/comm").read_text() == "cat\n")
    host = NetworkHost(f"10.9.0.{number}", ["nsenter", "--net", "--target", str(keeper.pid)], f"cable{number}")
    _ip(f"link add {host.cable} type veth peer name eth0 netns {keeper.pid}")
    _ip(f"link set {host.cable} master hub up")
    for command in ("link set lo up", f"addr add {host.address}/24 dev eth0", "link set eth0 up"):
        _ip(command, host.prefix)
    return host


def _ip(command, prefix=()):
    subprocess.run([*prefix, _IP, *command.split()], check=True)
