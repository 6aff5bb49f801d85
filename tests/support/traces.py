"""Small traces, written by the tests themselves."""

import json

from warmturn.trace.formats.native import write_trace
from warmturn.trace.model import Trace, TraceRequest


def call_entry(at_s, block_ids, tail=10, out=20, **fields):
    return {"t": at_s, "type": "n", "in": 64 * len(block_ids) + tail, "out": out, "hash_ids": block_ids, **fields}


def claude_code_session():
    """Turns that grow, start a sub-agent, shrink, and return to the abandoned branch."""
    subagent = [call_entry(0, [20, 21], api_time=1, think_time=0), call_entry(4, [20, 21, 22], think_time=3)]
    return {
        "id": "example",
        "block_size": 64,
        "requests": [
            call_entry(0, [1, 2, 3], api_time=2, think_time=0),
            call_entry(10, [1, 2, 3, 4], api_time=3, think_time=8),
            {"t": 15.5, "type": "subagent", "agent_id": "agent_001", "requests": subagent},
            call_entry(30, [1, 5], out=0),
            call_entry(40, [1, 2, 3, 4, 6], think_time=6),
        ],
    }


def write_session(path, session=None):
    path.write_text(json.dumps(session or claude_code_session(), indent=1))
    return path


def session(name, inputs, output=8, start_s=0.0, think_s=0.0, gap_s=0.0):
    """Each turn goes on from the one before it."""
    return [
        TraceRequest(
            request_id=f"{name}{turn}",
            session_id=name,
            turn=turn,
            arrival_s=start_s + gap_s * (turn - 1),
            input_length=length,
            output_length=output,
            **({"after": f"{name}{turn - 1}", "think_s": think_s, "continues": True} if turn > 1 else {}),
        )
        for turn, length in enumerate(inputs, 1)
    ]


def trace_of(*sessions, has_common_clock=True):
    return Trace([request for each in sessions for request in each], has_common_clock, prefers_think_time=True)


def trace_file(folder, *sessions, **options):
    write_trace(trace_of(*sessions, **options), folder / "trace.jsonl")
    return folder / "trace.jsonl"
