"""KV moving between worker processes, over each transport."""

import signal
import subprocess
from contextlib import ExitStack

import pytest
from support.checkpoints import random_prompt
from support.http import assert_at_rest, complete, info
from support.processes import running, wait_until_up
from support.reference import TOLERANCE, reference_logits, reference_model

from warmturn.common.network import free_port


def checked(url, model_path, prompt, **fields):
    reply = complete(url, prompt, 20, logprobs=20, return_tokens_as_token_ids=True, **fields)
    expected = reference_logits(reference_model(model_path), prompt, reply.token_ids).log_softmax(-1)
    assert reply.token_ids == expected.argmax(-1).tolist()
    for step, likeliest in enumerate(reply.json["choices"][0]["logprobs"]["top_logprobs"]):
        assert len(likeliest) == 20
        for name, logprob in likeliest.items():
            assert logprob == pytest.approx(float(expected[step, int(name.split(":")[1])]), abs=TOLERANCE)
    return reply


@pytest.mark.slow
def test_hand_off_and_move_over_each_transport_and_then_from_a_dead_source(checkpoint, device):
    model_path, direct = checkpoint(), "shm" if device == "cpu" else "cuda-ipc"
    options = [
        "--model-path",
        model_path,
        "--dtype",
        "float32",
        "--device",
        device,
        "--kv-cache-bytes",
        "8MiB",
    ]
    ports = {name: free_port() for name in ("near", "other", "tcp")}
    with ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                running(
                    "worker",
                    *options,
                    "--port",
                    port,
                    "--transfer-backend",
                    "tcp" if name == "tcp" else "auto",
                    stderr=subprocess.DEVNULL,
                )
            )
            for name, port in ports.items()
        }
        near, other, far = (wait_until_up(processes[name], port) for name, port in ports.items())
        page_bytes = info(near)["profile"]["kv_bytes_per_token"] * 16

        prompt = random_prompt(300, seed=1)
        complete(far, prompt, 1)
        ticket = complete(other, prompt, 1, kv_transfer_params={"do_remote_decode": True}).json["kv_transfer_params"]
        first = checked(near, model_path, prompt, session="s", kv_transfer_params=ticket)
        assert info(near)["pulled_bytes"] == {direct: 18 * page_bytes}

        prompt += [*first.token_ids, 1, 2, 3]
        move = {"remote_bootstrap_addr": near, "drop_source": True}
        assert checked(far, model_path, prompt, session="s", kv_transfer_params=move).cached_tokens == 304
        assert info(far)["pulled_bytes"] == {"tcp": page_bytes}
        assert info(near)["pages"]["cached"] == 0
        assert_at_rest(near, other, far)

        ticket = complete(far, prompt, 1, kv_transfer_params={"do_remote_decode": True}).json["kv_transfer_params"]
        processes["tcp"].send_signal(signal.SIGKILL)
        processes["tcp"].wait()
        leg = checked(near, model_path, prompt, kv_transfer_params=ticket).legs[-1]
        assert (leg["computed_tokens"], leg["pulled_bytes"]) == (len(prompt), 0)
        assert "no answer from the peer" in leg["pull_error"]
        assert_at_rest(near)
