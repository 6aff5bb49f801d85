"""Moving KV pages between workers: a planner, a protocol and transports. Private."""
