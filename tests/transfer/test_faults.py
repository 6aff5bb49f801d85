"""A real worker, and a peer in another process that goes wrong at each step of the protocol in turn."""

import signal
from functools import partial
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
from support.checkpoints import random_prompt
from support.http import assert_at_rest, call, eventually, info, send
from support.namespaces import on_private_network
from support.peers import child, pull_pages, read_from_stricken, serve_pages
from support.reference import Auditor

from warmturn.connector import BlockTable, Terms, TransferError
from warmturn.worker import exchange
from warmturn.worker.block_keys import BlockHasher
from warmturn.worker.page_layout import PageLayout

PROMPT, BLOCKS = random_prompt(100, seed=1), 6
TABLES = {"attention": BlockTable(range(BLOCKS))}
FAULTS = ["hang-up", "kill", "freeze", "drop", "repeat"]
# Messages, and the run of raw bytes.
SENDS = {("source", "tcp"): 12, ("source", "shm"): 7, ("reader", "tcp"): 7, ("reader", "shm"): 5}


@pytest.fixture(params=["tcp", "shm"])
def scene(request, host, checkpoint, monkeypatch):
    """A worker of 16 pages that has the prompt in its first, and a copy of them."""
    hasty = partial(Terms, timeout_s=0.3, lease_s=0.3)
    monkeypatch.setattr(exchange, "Terms", hasty)
    options = {"dtype": "float32", "device": "cpu", "max_cache_tokens": 256, "transfer_backend": request.param}
    worker = host.worker(model_path=checkpoint(), kv_cache_bytes="1MiB", **options)
    auditor, model = Auditor(checkpoint(), worker), worker.core.model
    auditor.check(worker.url, PROMPT, 1)
    return SimpleNamespace(
        backend=request.param,
        url=worker.url,
        address=("127.0.0.1", worker.core.exchange.port),
        auditor=auditor,
        terms=hasty(model.fingerprint.hex()),
        layout=model.memory.layout,
        pool=model.memory.regions[0],
        content=model.memory.regions[0].copy(),
        keys=BlockHasher(model.fingerprint, 16).chain(np.array(PROMPT), "", None).tobytes(),
        prompt_bytes=BLOCKS * model.layout.page_bytes,
    )


def source_for(scene, fault, end_token=16 * BLOCKS):
    assert call(f"{scene.url}/reset_prefix_cache", b"").json["success"]
    scene.pool.fill(0x7F)
    return child(serve_pages, scene.terms, scene.layout, [scene.content], end_token, TABLES, fault=fault)


def pull_from(source):
    return {"kv_transfer_params": dict(zip(("remote_host", "remote_port"), source.receive(), strict=True))}


def thaw(peer):
    eventually(lambda: psutil.Process(peer.process.pid).status() == psutil.STATUS_STOPPED)
    peer.signal(signal.SIGCONT)


@pytest.mark.parametrize("fault", FAULTS)
def test_the_source_goes_wrong(scene, fault):
    failures = 0
    for step in range(SENDS["source", scene.backend]):
        with source_for(scene, (fault, step)) as source:
            leg = scene.auditor.check(scene.url, PROMPT, 2, **pull_from(source)).legs[0]
            assert source.receive() == "reached"
            assert leg["pulled_tokens"] == (0 if "pull_error" in leg else 16 * BLOCKS)
            assert_at_rest(scene.url)
            failures += "pull_error" in leg
            if fault == "freeze":
                thaw(source)
            if fault != "kill":
                eventually(lambda source=source: source.ask() == 0)
            assert scene.auditor.check(scene.url, PROMPT, 2).cached_tokens == 16 * BLOCKS, "nothing landed late"
    assert info(scene.url)["failed_pulls"] == failures
    assert failures == step + 1 or fault in ("hang-up", "repeat")


@pytest.mark.parametrize("fault", FAULTS)
def test_the_reader_goes_wrong(scene, fault):
    for step in range(SENDS["reader", scene.backend]):
        order = scene.address, scene.keys, TABLES, scene.backend, (fault, step)
        with child(pull_pages, scene.terms, scene.layout, *order) as reader:
            assert reader.receive() == "reached"
            if fault == "freeze":
                assert_at_rest(scene.url)
                # Its lease has lapsed, if it got so far as to take one. So another request may have the pages.
                if step > 1:
                    scene.pool.fill(0x7F)
                thaw(reader)
            if fault != "kill" and not isinstance(result := reader.receive(), TransferError):
                assert np.array_equal(result[0][: scene.prompt_bytes], scene.content[: scene.prompt_bytes])
            assert_at_rest(scene.url)
        scene.pool[:] = scene.content


def test_the_client_gives_up_and_the_next_request_gets_other_pages(scene):
    for step in range(SENDS["source", scene.backend]):
        with source_for(scene, ("freeze", step)) as source:
            client = send(f"{scene.url}/v1/completions", {"prompt": PROMPT, "max_tokens": 50, **pull_from(source)})
            assert source.receive() == "reached"
            client.close()
            other = random_prompt(100, seed=2)
            scene.auditor.check(scene.url, other, 2)
            thaw(source)
            assert_at_rest(scene.url)
            eventually(lambda source=source: source.ask() == 0)
            assert scene.auditor.check(scene.url, other, 2).cached_tokens == 16 * BLOCKS
            scene.auditor.check(scene.url, PROMPT, 2)


def test_every_step_is_counted_and_what_the_source_lacks_is_computed(scene):
    with source_for(scene, ("kill", SENDS["source", scene.backend]), end_token=32) as source:
        leg = scene.auditor.check(scene.url, PROMPT, 2, **pull_from(source)).legs[0]
        assert (leg["pulled_tokens"], leg["computed_tokens"], source.ask()) == (32, 68, 0)
    order = scene.address, scene.keys, TABLES, scene.backend, ("kill", SENDS["reader", scene.backend])
    with child(pull_pages, scene.terms, scene.layout, *order) as reader:
        assert isinstance(reader.receive(), list)


def test_a_library_writes_nothing_once_its_read_has_failed(library):
    layout = PageLayout(kv_heads=2, layers=2, block_tokens=16, head_dim=64, dtype="float32").of_pool(2500)
    content = np.random.default_rng(0).integers(1, 255, layout.region_bytes[0], np.uint8)
    # More copies than Mooncake's queue takes.
    terms, tables = Terms("model", timeout_s=3), {"attention": BlockTable(range(2500)[::-1])}

    def work(_):
        with child(read_from_stricken, terms, layout, tables, library) as reader:
            # The second round shows that the reader goes on.
            for number in (signal.SIGSTOP, signal.SIGKILL):
                with child(serve_pages, terms, layout, [content], 16 * 2500, tables, library) as source:
                    arrived, failure, has_late_writes = reader.ask((source.receive(), source.process.pid, number))
                assert np.array_equal(arrived, content)
                assert failure and not has_late_writes

    on_private_network([], work)
