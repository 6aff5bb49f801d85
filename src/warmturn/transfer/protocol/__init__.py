"""The two ends of the protocol in `wire.transfer`. They run on threads, whose copies release the interpreter's lock."""
