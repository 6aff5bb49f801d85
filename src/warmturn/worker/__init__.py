"""The built-in worker: the engine, a runner and HTTP. Private."""
