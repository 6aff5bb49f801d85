"""A task with a tool loop and a sub-agent, as a scripted model plays it for each real client."""

import re
from collections import defaultdict

from support import agent_clients
from support.scripted_apis import ToolCall

MAIN_TASK = "Survey the orchard."
SUB_TASK = "Count the quinces."
SUB_REPORT = "There are 41 quinces."
MAIN_REPORT = "The survey is complete."
FILES = ["apples", "pears", "plums", "quinces", "medlars"]


class Model:
    """The main agent reads two files, has a sub-agent read two, reads one more, and reports."""

    def __init__(self, project):
        self.project = project
        self.conversations = defaultdict(list)
        self._steps = {"main": self._main(), "sub": self._sub()}

    def __call__(self, turn):
        if not turn.body.get("tools"):
            return "Orchard survey"
        name = "main" if MAIN_TASK in turn.prompt else "sub"
        self.conversations[name].append(turn)
        return next(self._steps[name], MAIN_REPORT)

    def _main(self):
        yield self.read("apples")
        yield self.read("pears")
        yield from self.delegate()
        yield self.read("plums")

    def _sub(self):
        yield self.read("quinces")
        yield self.read("medlars")
        yield SUB_REPORT


class ClaudeCodeModel(Model):
    def read(self, name):
        return ToolCall("Read", {"file_path": str(self.project / name)})

    def delegate(self):
        tools = {tool["name"] for tool in self.conversations["main"][-1].body["tools"]}
        if "Task" in tools:
            # Its name before version 2.1.
            yield ToolCall("Task", {"description": "Count", "prompt": SUB_TASK, "subagent_type": "general-purpose"})
            return
        yield ToolCall("Agent", {"description": "Count", "prompt": SUB_TASK, "run_in_background": False})


class CodexModel(Model):
    def read(self, name):
        return ToolCall("exec_command", {"cmd": f"cat {name}", "login": False})

    def delegate(self):
        if b"spawn_agent" not in self.conversations["main"][-1].content:
            # Early versions have no sub-agents.
            return
        yield ToolCall("spawn_agent", {"message": SUB_TASK}, "multi_agent_v1")
        spawned = self.conversations["main"][-1].body["input"][-1]["output"]
        agent_id = re.search(r"[0-9a-f-]{36}", spawned)[0]
        yield ToolCall("wait_agent", {"targets": [agent_id], "timeout_ms": 120_000}, "multi_agent_v1")


class OpenCodeModel(Model):
    def read(self, name):
        return ToolCall("read", {"filePath": str(self.project / name)})

    def delegate(self):
        yield ToolCall("task", {"description": "Count", "prompt": SUB_TASK, "subagent_type": "general"})


CLIENTS = {
    "claude": ("WARMTURN_CLAUDE_CODE", agent_clients.claude_code, ClaudeCodeModel),
    "codex": ("WARMTURN_CODEX", agent_clients.codex, CodexModel),
    "opencode": ("WARMTURN_OPENCODE", agent_clients.opencode, OpenCodeModel),
}


def plant_orchard(project):
    project.mkdir()
    for name in FILES:
        (project / name).write_text("".join(f"Row {row} has {name}.\n" for row in range(300)))
    return project
