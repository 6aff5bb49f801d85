"""Learning of a turn that another router has served, so that this one could serve the next."""

from msgspec import Struct

from warmturn.routing.conversation import Conversation
from warmturn.routing.model import Prompt
from warmturn.routing.router import Router
from warmturn.routing.turn import Turn


class Standing(Struct, frozen=True, kw_only=True, gc=False):
    """Where a turn has left its conversation."""

    conversation: str
    # A worker ignores a drop that is numbered below the last turn that it saw, whichever router sent that.
    number: int
    number_in_session: int
    prompt_tokens: int
    is_counted: bool
    output_tokens: int
    opening_tokens: int
    is_kept: bool

    @classmethod
    def after(cls, turn: Turn) -> "Standing":
        conversation = turn.conversation
        return cls(
            conversation=conversation.name,
            number=turn.number,
            number_in_session=turn.number_in_session,
            prompt_tokens=conversation.prompt_tokens,
            is_counted=conversation.is_counted,
            output_tokens=conversation.output_tokens,
            opening_tokens=conversation.opening_tokens,
            is_kept=conversation.is_kept,
        )


def adopt(
    router: Router, standing: Standing, prompt: Prompt, home: str, prefill_worker: str | None, answered_s: float
) -> Conversation | None:
    """Notes another router's turn, and leaves its live tokens for that router to count.

    Returns None if this router is serving the conversation, and so knows better.
    """
    conversations = router.conversations
    name = standing.conversation
    conversation = conversations.get(name) or conversations.recall(name, answered_s)
    if conversation is None or conversation.running_turns:
        return None
    if conversation.home and conversation.home != home and router.workers.specs[conversation.home].capabilities.drops:
        router.caches.drop(conversation.home, name)
    if standing.is_kept:
        router.caches.add(home, prompt, name)

    # Otherwise this turn's own length would be taken for a pause.
    conversation.answered_s = None
    conversations.begin_turn(conversation, answered_s)
    conversations.note_first_token(conversation, prompt)
    conversations.end_turn(conversation, answered_s)
    conversations.set_home(conversation, home, prefill_worker)
    conversations.set_live(conversation, None)

    conversation.turns = standing.number
    conversation.is_counted = standing.is_counted
    conversation.output_tokens = standing.output_tokens
    conversation.opening_tokens = standing.opening_tokens
    conversation.is_kept = standing.is_kept
    conversation.lost_tokens = None
    session = conversation.session
    session.turns = standing.number_in_session
    session.worker = home
    session.prefill_worker = prefill_worker or session.prefill_worker
    return conversation
