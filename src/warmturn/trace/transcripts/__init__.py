"""What coding agents record of their own sessions: lengths and times, and no hashes of prompts."""
