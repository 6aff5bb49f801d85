"""Commands that read and write traces."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, TypeAlias

from cyclopts import Parameter

from warmturn.cli import groups
from warmturn.cli.groups import Flags
from warmturn.common.errors import require
from warmturn.jobs.settings import ProfileSettings
from warmturn.trace.settings import (
    DEFAULT_SAMPLE_RATE,
    AgentTraceSettings,
    FixedLengthSettings,
    SampleProfile,
    SampleSettings,
    SmallAppendSettings,
)

_Source: TypeAlias = Annotated[Path, Parameter(help="A trace in any format that `profile` reads.")]
_Output: TypeAlias = Annotated[Path, Parameter(help="The trace to write, in our format. Gzipped if it ends in .gz.")]


@dataclass(frozen=True, kw_only=True)
class _SampleSessionsSettings(SampleSettings):
    sample_profile: Annotated[SampleProfile, Parameter(name="--profile")] = "default"


def profile(*, settings: Flags[ProfileSettings] = ProfileSettings(), verbose: groups.Verbose = False) -> None:
    from warmturn.jobs.traces import profile
    from warmturn.report.terminal import print_sections

    print_sections(profile(settings))


def convert_trace(*, trace: _Source, output: _Output, verbose: groups.Verbose = False) -> None:
    from warmturn.jobs.traces import derive_trace

    print(derive_trace(trace, output, lambda whole: whole))


def sample_sessions(
    *,
    trace: _Source,
    output: _Output,
    seed: Annotated[int, Parameter(help="The same seed gives the same sample.")] = 0,
    settings: Annotated[Flags[_SampleSessionsSettings], Parameter(group="Sampling")] = _SampleSessionsSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.jobs.traces import derive_trace
    from warmturn.trace.sampling import sample_sessions

    settings = replace(settings, session_sample_rate=settings.session_sample_rate or DEFAULT_SAMPLE_RATE)
    print(derive_trace(trace, output, lambda whole: sample_sessions(whole, settings, seed)))


def normalize_trace_lengths(
    *,
    trace: _Source,
    output: _Output,
    max_requests: Annotated[int | None, Parameter(help="Keep only the earliest requests.")] = None,
    lengths: Flags[FixedLengthSettings] = FixedLengthSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.jobs.traces import derive_trace
    from warmturn.trace.fixed_lengths import normalize_lengths
    from warmturn.trace.model import Trace
    from warmturn.trace.reshape import first_requests

    def normalize(whole: Trace) -> Trace:
        return normalize_lengths(first_requests(whole, max_requests) if max_requests else whole, lengths)

    require(max_requests is None or max_requests > 0, "--max-requests must be a number above 0")
    print(derive_trace(trace, output, normalize))


def make_small_append_trace(
    *,
    output: _Output,
    settings: Flags[SmallAppendSettings] = SmallAppendSettings(),
    lengths: Flags[FixedLengthSettings] = FixedLengthSettings(),
    verbose: groups.Verbose = False,
) -> None:
    from warmturn.jobs.traces import save_trace
    from warmturn.trace.fixed_lengths import make_small_append_trace

    print(save_trace(make_small_append_trace(settings, lengths), output))


def make_agent_trace(
    *, output: _Output, settings: Flags[AgentTraceSettings] = AgentTraceSettings(), verbose: groups.Verbose = False
) -> None:
    from warmturn.jobs.traces import save_trace
    from warmturn.trace.agents import make_agent_trace

    print(save_trace(make_agent_trace(settings), output))
