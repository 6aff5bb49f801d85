"""Keeps a terminating worker's engine up while any router lists its pod. It runs on the engine's own Python."""

import http.client
import os
import socket
import time

HOST, PORT = os.environ["WARMTURN_ROUTERS"].rsplit(":", 1)
LABEL = f'worker_pod="{os.environ["POD_NAME"]}"'.encode()
AUTHORIZATION = {"Authorization": "Bearer " + os.environ["WARMTURN_METRICS_KEY"].strip()}
# A router that is gone for this long has no turn here.
SILENCE_S = 10


def is_listed_by(address):
    connection = http.client.HTTPConnection(address, int(PORT), timeout=2)
    try:
        connection.request("GET", "/metrics", headers=AUTHORIZATION)
        reply = connection.getresponse()
        if reply.status != 200:
            raise OSError(reply.status)
        return LABEL in reply.read()
    finally:
        connection.close()


deadline_s = time.monotonic() + int(os.environ["WARMTURN_PRE_STOP_S"])
listed_s = time.monotonic()
while time.monotonic() < min(deadline_s, listed_s + SILENCE_S):
    try:
        addresses = {each[4][0] for each in socket.getaddrinfo(HOST, PORT, type=socket.SOCK_STREAM)}
    except OSError:
        addresses = set()
    is_known = bool(addresses)
    is_listed = False
    for address in addresses:
        try:
            is_listed |= is_listed_by(address)
        except (OSError, http.client.HTTPException):
            is_known = False
    if is_listed:
        listed_s = time.monotonic()
    elif is_known:
        break
    time.sleep(0.5)
