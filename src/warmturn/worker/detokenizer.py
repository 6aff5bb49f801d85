"""Generated tokens as text, released only once later tokens cannot change it."""

from warmturn.worker.tokenizer import Tokenizer

# A character is at most four bytes, so a longer run of broken ones will not be mended by more tokens.
_MAX_TOKENS_PER_CHARACTER = 4


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, skip_special_tokens: bool, last_prompt_id: int) -> None:
        self._tokenizer = tokenizer
        self._skip_special_tokens = skip_special_tokens
        # How a token is spelt can depend on the one before it, so released tokens are decoded again as context.
        self._context = [last_prompt_id]
        self._pending: list[int] = []

    def push(self, token_id: int) -> str:
        self._pending.append(token_id)
        text = self._pending_text()
        if text.endswith("\ufffd") and len(self._pending) < 2 * _MAX_TOKENS_PER_CHARACTER:
            return ""
        self._context = self._pending
        self._pending = []
        return text

    def flush(self) -> str:
        return self._pending_text() if self._pending else ""

    def _pending_text(self) -> str:
        known = self._tokenizer.decode(self._context, self._skip_special_tokens)
        return self._tokenizer.decode(self._context + self._pending, self._skip_special_tokens)[len(known) :]
