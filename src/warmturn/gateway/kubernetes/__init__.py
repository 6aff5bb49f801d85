"""Finding workers, or any other pods, by a label selector. Only `api_server` needs the `kubernetes` extra."""
