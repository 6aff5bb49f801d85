"""The messages that processes exchange, as types. Private."""
