"""A reader's question for the keys of a session, which lets it pull without the prompt."""

from warmturn.transfer.protocol.greeting import Terms, connect
from warmturn.wire.transfer import Address, Find, Found


def find_session(terms: Terms, source: Address, session_id: str) -> Found:
    with connect(source, terms) as channel:
        return channel.ask(Find(session_id), Found)
