"""Text in pieces: characters split over tokens, stop strings, tool calls."""

import json

import numpy as np
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.checkpoints import END, save_reciter
from support.http import call, complete

from warmturn.worker.block_keys import BlockHasher
from warmturn.worker.detokenizer import Detokenizer
from warmturn.worker.markers import MarkerScanner
from warmturn.worker.tokenizer import ByteTokenizer
from warmturn.worker.tool_calls import ToolCallParser, ToolFormat, tool_format_of

TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
TEMPLATE = (
    "{% if tools %}{{ tools | tojson }} MARKER{% endif %}{{ mood }}{% for message in messages %}"
    "[{{ message.role }}]{{ message.content }}"
    "{% for call in message.tool_calls %}({{ call.function.arguments.path }}){% endfor %}{% endfor %}"
)


@given(st.text(st.characters(codec="utf-8", exclude_characters="\ufffd")))
def test_no_character_is_released_in_halves(text):
    detokenizer = Detokenizer(ByteTokenizer(), True, last_prompt_id="é".encode()[-1])
    assert "".join(map(detokenizer.push, text.encode())) + detokenizer.flush() == text


@given(st.lists(st.text("abc", max_size=3)), st.text("abc", min_size=1, max_size=4))
def test_text_stops_before_the_marker_however_it_is_cut(pieces, marker):
    scanner = MarkerScanner([marker])
    passed = "".join(map(scanner.push, pieces))
    before, found, _ = "".join(pieces).partition(marker)
    assert (passed if found else passed + scanner.held, scanner.found) == (before, found or None)


@given(st.lists(st.lists(st.integers(0, 1), max_size=14), max_size=6))
def test_a_remembered_session_gets_the_keys_that_hashing_from_scratch_gives(turns):
    hasher = BlockHasher(b"weights", block_tokens=2)
    for tokens in (np.array(turn, np.int32) for turn in turns):
        keys = hasher.chain(tokens, "", "session")
        assert keys.tobytes() == hasher.chain(tokens, "", None).tobytes()
        assert not set(keys.tolist()) & set(BlockHasher(b"others", 2).chain(tokens, "", None).tolist())
        hasher.remember(tokens, keys, "", "session")


@pytest.mark.parametrize(
    ("tool_format", "text"),
    [
        (ToolFormat.TAGGED_JSON, "a <tool_call>{broken</tool_call> b"),
        (ToolFormat.TAGGED_JSON, "ends in <tool_"),
        (ToolFormat.BARE_JSON, 'for example {"name": "read"}'),
        (ToolFormat.BARE_JSON, '{"answer": 42}'),
    ],
)
def test_what_is_no_call_stays_text(tool_format, text):
    parser = ToolCallParser(tool_format)
    streamed = "".join(map(parser.push, text))
    rest, calls = parser.finish()
    assert (streamed + rest, calls) == (text, [])


@pytest.mark.parametrize(
    ("marker", "pieces", "content", "paths"),
    [
        (
            "<tool_call>",
            [
                "Looking.",
                "<tool",
                '_call>\n{"name": "read", "arguments": {"path": "a"}}\n</tool_call>\n',
                '<tool_call>{"name": "read", "arguments": {"path": "b"}}</tool_call>',
            ],
            "Looking.",
            ["a", "b"],
        ),
        ("", ['{"name": "read", ', '"parameters": {"path": "a"}}'], None, ["a"]),
    ],
)
def test_a_models_tool_calls_reach_the_official_client(host, tmp_path, marker, pieces, content, paths):
    model = save_reciter(tmp_path, pieces, TEMPLATE.replace("MARKER", marker))
    worker = host.worker(model_path=model, served_model_name="reciter", device="cpu", kv_cache_bytes="8MiB")
    client = openai.OpenAI(base_url=f"{host.router(direct=[worker]).url}/v1", api_key="none")
    request = {"model": "reciter", "messages": [{"role": "user", "content": "go"}], "tools": TOOLS, "temperature": 0}

    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    whole = client.chat.completions.create(**request).choices[0]
    for choice in (whole, streamed):
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", content)
        calls = [(each.function.name, json.loads(each.function.arguments)) for each in choice.message.tool_calls]
        assert calls == [("read", {"path": path}) for path in paths]
    plain = client.chat.completions.create(**request, tool_choice="none", logprobs=True, top_logprobs=2).choices[0]
    assert plain.message.content == "".join(pieces)
    assert [entry.top_logprobs[0].token for entry in plain.logprobs.content[:-1]] == pieces
    for skips, ending in ((True, ""), (False, END)):
        spelt = complete(worker.url, "x", len(pieces) + 1, skip_special_tokens=skips)
        assert spelt.json["choices"][0]["text"] == "".join(pieces) + ending

    # The call and its result go back in, as the template expects them.
    history = [whole.message.model_dump(), {"role": "tool", "content": [{"type": "text", "text": "ok"}]}]
    tokens = call(f"{worker.url}/tokenize", {"messages": history, "chat_template_kwargs": {"mood": "calm"}}).json[
        "tokens"
    ]
    expected = f"calm[assistant]{content or ''}{''.join(f'({path})' for path in paths)}[tool]ok"
    assert worker.core.model.tokenizer.decode(tokens, False) == expected
    replaced = {"messages": history, "chat_template_kwargs": {"chat_template": "{{ 1 }}"}}
    assert call(f"{worker.url}/tokenize", replaced).status == 400


def test_calls_in_xml_are_not_taken_for_json():
    assert tool_format_of("tools <tool_call>{}</tool_call>") is ToolFormat.TAGGED_JSON
    assert tool_format_of("tools <tool_call><function=name></function></tool_call>") is None
