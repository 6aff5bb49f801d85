"""How a transfer fails."""


class TransferError(Exception):
    """A pull cannot be trusted or completed. All of its destination is invalid, and nothing writes there any more."""


class Silent(TransferError):
    """The peer said nothing in time."""


class Disconnected(TransferError):
    """There was no connection, or it broke."""
