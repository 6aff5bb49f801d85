"""OpenAI's chat completions."""

from warmturn.wire.apis.completions import Completions
from warmturn.wire.bodies import Fields, count_in


class Chat(Completions):
    path = "/v1/chat/completions"
    prompt_fields = ("tools", "documents", "messages")

    def max_output_tokens(self, fields: Fields) -> int | None:
        return count_in(fields, "max_completion_tokens") or count_in(fields, "max_tokens")


CHAT = Chat()
