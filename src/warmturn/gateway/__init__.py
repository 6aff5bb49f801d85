"""The router process: the routing core behind HTTP. Private."""
