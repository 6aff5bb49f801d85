"""Prompts as messages of text, for chat completions, Messages and Responses.

Filler is made of words that are one token in common vocabularies. Three small requests show what a word and a
message cost on this server, so lengths come out right with no tokenizer.
"""

from dataclasses import dataclass, replace

import msgspec
import numpy as np

from warmturn.common.chains import counters
from warmturn.common.errors import require
from warmturn.measure.client import COUNTED_STREAMING, STREAMING, Client
from warmturn.measure.exchange import Exchange
from warmturn.measure.prompts import EXACT_OUTPUT, Answer, PromptPart, draw
from warmturn.measure.servers import Server
from warmturn.measure.settings import ClientSettings
from warmturn.wire.apis import CHAT, MESSAGES, RESPONSES, Api

# All of one length, so that they also cost alike where a token is a byte.
_WORDS = np.frombuffer(
    b" the and for are but not you all can had her was one our out day get has him his how man new now old see two way"
    b" who boy did its let put say she too use dog car run red big end far few got job key law low map may off own pay"
    b" set top try war win yes yet air",
    np.uint32,
)
_SHORT_WORDS = 8
_LONG_WORDS = 72
_REFUSED = (400, 422)
_APIS = {"chat": CHAT, "messages": MESSAGES, "responses": RESPONSES}


@dataclass(frozen=True, kw_only=True)
class TextPrompts:
    api: Api
    moves_marks: bool
    # Some servers refuse parameters that the API's maker does not have. Their answers may then end early.
    takes_extensions: bool = True
    tokens_per_word: float = 1.0
    # What the template adds to a first message, and to each answer with the message after it.
    opening_tokens: float = 0.0
    turn_tokens: float = 0.0

    def fields(self, pieces: list[tuple[PromptPart, int]]) -> dict[str, object]:
        texts: list[list[str]] = [[]]
        position = self.opening_tokens
        for part, end in pieces:
            if part.answer:
                share = min(1.0, (end - part.start) / part.answer.tokens)
                characters = max(1, round(share * len(part.answer.text)))
                # The assistant's message, and the start of the user's next.
                texts.append([part.answer.text[:characters]])
                texts.append([])
                position += share * part.answer.tokens + self.turn_tokens
            # A message is never empty. What that or the template overshoots, later parts make up for.
            least_count = 0 if texts[-1] else 1
            count = max(round((end - position) / self.tokens_per_word), least_count)
            texts[-1].append(_words(part.seed, count))
            position += count * self.tokens_per_word
        return self.fields_of(["".join(text) for text in texts])

    def fields_of(self, texts: list[str]) -> dict[str, object]:
        """The user's and the assistant's texts take turns."""
        roles = ["assistant" if index % 2 else "user" for index in range(len(texts))]
        if self.api is RESPONSES:
            return {"input": list(map(_input_item, roles, texts)), "store": False}
        contents: list[object] = list(texts)
        if self.moves_marks:
            # As from Claude Code, the marked message is a block, and comes back in the next turn as a string.
            contents[-1] = [{"type": "text", "text": texts[-1], "cache_control": {"type": "ephemeral"}}]
        return {"messages": [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]}

    def output_fields(self, tokens: int, stream: bool) -> dict[str, object]:
        fields: dict[str, object] = {self.api.length_field: tokens}
        if self.takes_extensions:
            fields |= EXACT_OUTPUT
            if self.api is MESSAGES:
                # Here vLLM overlooks `ignore_eos`.
                fields["min_tokens"] = tokens
        if stream and self.api.has_optional_usage:
            fields |= COUNTED_STREAMING if self.takes_extensions else STREAMING
        elif stream:
            fields["stream"] = True
        return fields

    def answer_in(self, exchange: Exchange) -> Answer | None:
        """Reasoning is left out of the history, as agents leave it out."""
        text = "".join(exchange.content)
        share = len(text) / max(len(text) + exchange.reasoning_characters, 1)
        tokens = round(share * (exchange.output_tokens or len(text.split()) * self.tokens_per_word))
        return Answer(tokens, text=text) if tokens and text.strip() else None


async def measure_text_costs(client: Client, server: Server, sending: ClientSettings, salt: int) -> TextPrompts:
    """Finds what words and messages cost on a server. Its requests are over before a run's clock starts."""
    prompts = TextPrompts(api=_APIS[sending.prompt_format], moves_marks="moving-marks" in sending.habit)
    url = server.url_of(prompts.api.path)

    async def ask(*word_counts: int) -> Exchange:
        texts = [_words(salt % 2**63, count) for count in word_counts]
        body = {"model": server.model.id, **prompts.fields_of(texts), **prompts.output_fields(1, stream=False)}
        return await client.generate(url, msgspec.json.encode(body))

    short = await ask(_SHORT_WORDS)
    if short.status in _REFUSED:
        prompts = replace(prompts, takes_extensions=False)
        short = await ask(_SHORT_WORDS)
    require(short.status == 200, f"{url} fails a small request: {short.error}")
    long = await ask(_LONG_WORDS)
    three = await ask(*[_SHORT_WORDS] * 3)
    # A server that does not count, or counts nonsense, is left with a token a word.
    if not (short.prompt_tokens and long.prompt_tokens and three.prompt_tokens):
        return prompts
    if long.prompt_tokens <= short.prompt_tokens:
        return prompts
    tokens_per_word = (long.prompt_tokens - short.prompt_tokens) / (_LONG_WORDS - _SHORT_WORDS)
    message_tokens = _SHORT_WORDS * tokens_per_word
    return replace(
        prompts,
        tokens_per_word=tokens_per_word,
        opening_tokens=short.prompt_tokens - message_tokens,
        turn_tokens=three.prompt_tokens - short.prompt_tokens - 2 * message_tokens,
    )


def _words(seed: int, count: int) -> str:
    return _WORDS[draw(counters(count) + np.uint64(seed), len(_WORDS))].tobytes().decode()


def _input_item(role: str, text: str) -> dict[str, object]:
    kind = "output_text" if role == "assistant" else "input_text"
    return {"type": "message", "role": role, "content": [{"type": kind, "text": text}]}
