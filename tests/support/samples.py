"""A few rows of each public trace format."""

import json


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def bailian_row(chat_id, parent, at_s, block_ids, tail=0, out=4):
    lengths = {"input_length": 16 * len(block_ids) + tail, "output_length": out}
    ids = [*block_ids, 900 + chat_id][: len(block_ids) + bool(tail)]
    return {"chat_id": chat_id, "parent_chat_id": parent, "timestamp": at_s, "type": "any", "hash_ids": ids, **lengths}


def mooncake_row(at_ms, block_ids, tail=100):
    ids = [*block_ids, 900 + at_ms]
    return {"timestamp": at_ms, "input_length": 512 * len(block_ids) + tail, "output_length": 10, "hash_ids": ids}


def dynamo_row(session, at_ms, hashes, parent=None):
    request = {"input_tokens": 16 * len(hashes), "output_tokens": 5, "cached_tokens": 8, "total_time_ms": 1000.0}
    request |= {"request_received_ms": at_ms, "replay": {"trace_block_size": 16, "input_sequence_hashes": hashes}}
    agent = {"session_id": session, "parent_session_id": parent}
    event = {"schema": "dynamo.request.trace.v1", "event_type": "request_end", "agent_context": agent}
    return {"timestamp": 0, "event": event | {"request": request}}


def tracelab_row(second, tokens, cached):
    events = [{"timestamp": f"2026-06-01T05:40:{each}.000Z"} for each in (second + 2, second)]
    lengths = {"input_tokens_total": tokens, "prefix_tokens": cached, "output_tokens": 10}
    return {"session_id": "s", "timing_events": events, **lengths}


TOOL_EVENT = {"event": {"schema": "dynamo.request.trace.v1", "event_type": "tool_start"}}
AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:58.5000000,4808,10\n2023-11-17 00:00:01.0000000,30,8"
SAMPLES = {
    "Bailian": json_lines(
        bailian_row(1, -1, 0.5, [1, 2], tail=3),
        bailian_row(2, 1, 2.5, [1, 2, 3], tail=3),
        bailian_row(3, 1, 3.5, [1, 2, 4]),
        bailian_row(4, 77, 4.5, [2, 1, 3]),
        bailian_row(5, 2, 6.5, [1]),
    ),
    "Mooncake": json_lines(
        mooncake_row(0, [0]), mooncake_row(1, [0, 1]), mooncake_row(2, [0, 2]), mooncake_row(3000, [0, 1, 3])
    ),
    "Dynamo": json_lines(
        dynamo_row("sub", 1779163053000, [7], parent="root"),
        TOOL_EVENT,
        dynamo_row("root", 1779163050000, [2**64 - 1]),
        dynamo_row("root", 1779163055000, [2**64 - 1, 5]),
    ),
    "TraceLab": json_lines(tracelab_row(10, 100, 60), tracelab_row(15, 150, 100), tracelab_row(20, 80, 40)),
    "Azure": AZURE,
    "BurstGPT": "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,x,2,GPT-4,100,20,120,Conversation log\n9,,1,ChatGPT,50,0,50,API log\n15,x,3,GPT-4,140,5,145,Conversation log\n",
}
