"""Other people's clients, through the router to real vLLM. WARMTURN_AIPERF is an `aiperf` command."""

import json
import os
import subprocess

import anthropic
import openai
import pytest
from support.engines import installed, served
from transformers.utils import cached_file

from warmturn.worker.settings import DEFAULT_MODEL

pytestmark = pytest.mark.timeout(1200)
KEY = "a-key"
ASKED = {"model": DEFAULT_MODEL, "max_tokens": 8, "messages": [{"role": "user", "content": "Name a colour."}]}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with served(tmp_path_factory.mktemp("vllm"), "nixl", "--api-key", KEY, is_pair=False) as fleet:
        yield fleet.url


def test_openai(url):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY)
    whole = client.chat.completions.create(**ASKED, temperature=0).choices[0].message.content
    chunks = client.chat.completions.create(**ASKED, temperature=0, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == whole != ""
    assert client.responses.create(model=DEFAULT_MODEL, input="Name a colour.", max_output_tokens=16).output_text


def test_anthropic(url):
    client, greedy = anthropic.Anthropic(base_url=url, api_key=KEY), {"extra_body": {"temperature": 0}}
    whole = client.messages.create(**ASKED, **greedy)
    with client.messages.stream(**ASKED, **greedy) as stream:
        assert stream.get_final_text() == whole.content[0].text != ""
    assert client.messages.count_tokens(model=DEFAULT_MODEL, messages=ASKED["messages"]).input_tokens > 5
    with pytest.raises(anthropic.AuthenticationError):
        client.with_options(api_key="another").messages.create(**ASKED)


def test_vllm_bench_serve(url, tmp_path):
    flags = f"--base-url {url} --model {DEFAULT_MODEL} --dataset-name random --num-prompts 4 --random-input-len 64"
    flags += f" --random-output-len 8 --ignore-eos --save-result --result-filename {tmp_path}/result.json"
    command = [installed("WARMTURN_VLLM"), "bench", "serve", *flags.split(), "--tokenizer", tokenizer_folder()]
    subprocess.run(command, check=True, env=os.environ | {"OPENAI_API_KEY": KEY})
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 32)


def test_aiperf(url, tmp_path):
    flags = f"--url {url} --model {DEFAULT_MODEL} --endpoint-type chat --streaming --request-count 4 --isl 64 --osl 8"
    flags += f" --api-key {KEY} --artifact-dir {tmp_path} --ui-type none --no-gpu-telemetry --no-server-metrics"
    subprocess.run(
        [installed("WARMTURN_AIPERF"), "profile", *flags.split(), "--tokenizer", tokenizer_folder()], check=True
    )
    result = json.loads((tmp_path / "profile_export_aiperf.json").read_text())
    assert (result["request_count"]["avg"], result.get("error_request_count")) == (4, None)


def tokenizer_folder():
    return cached_file(DEFAULT_MODEL, "tokenizer.json", local_files_only=True).removesuffix("/tokenizer.json")
