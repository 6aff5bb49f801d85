import pytest
from support.traces import session, trace_of

from warmturn import api
from warmturn.cost.cards import bundled_cards
from warmturn.cost.estimate import ServerConfig
from warmturn.cost.lookup import find_card, find_profile
from warmturn.cost.steps import decode_seconds, prefill_seconds

MODEL = "Qwen/Qwen3-8B"
SHEET = """memory_gb = 150
memory_gb_per_s = 4800
tflops_16_bit = 989
tflops_8_bit = 1979
link_gb_per_s = 450
"""


@pytest.fixture
def sheet(tmp_path):
    def write(text):
        (tmp_path / "mine.toml").write_bytes(text.encode())
        return str(tmp_path / "mine.toml")

    return write


def test_only_cards_with_measured_runs_are_called_fitted():
    origins = {name: find_profile(name, MODEL, ServerConfig()).origin for name in bundled_cards()}
    unchecked = {name for name, origin in origins.items() if origin.startswith("unchecked")}
    assert origins.keys() - unchecked == {"h100", "h200", "b200", "b300"}


def test_a_faster_card_is_faster():
    times = [find_profile(name, MODEL, ServerConfig()).step_times for name in ("b200", "H200", "h100", "a100")]
    decodes_s = [decode_seconds(each, 32, 32 * 50_000) for each in times]
    prefills_s = [prefill_seconds(each, 50_000, 4000) for each in times]
    assert decodes_s == sorted(decodes_s)
    assert prefills_s[0] < prefills_s[1] <= prefills_s[2] < prefills_s[3]


def test_a_users_sheet_simulates_as_ours_does_and_is_never_called_checked(sheet):
    trace = trace_of(session("a", [4000, 4100]))
    own, ours = (
        api.simulate(trace, model_path=MODEL, hardware=name) for name in (sheet(SHEET + "is_checked = true"), "h200")
    )
    assert own.summary.ttft_s == ours.summary.ttft_s
    assert find_profile(sheet(SHEET + "is_checked = true"), MODEL, ServerConfig()).origin.startswith("unchecked")


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + SHEET.replace("\n", "\r\n\r\n"),
        SHEET.upper(),
        SHEET.replace("_", "-"),
        SHEET.replace("150", '"150"'),
        "# From the maker's sheet\n" + SHEET.replace("989", "989.0"),
    ],
)
def test_a_sheet_as_people_type_it_is_the_clean_one(sheet, text):
    assert find_card(sheet(SHEET)) == find_card(sheet(text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SHEET.replace("memory_gb = 150\n", ""), "missing required field `memory_gb`"),
        (SHEET.replace("4800", "4.8e12"), "memory_gb_per_s"),
        (SHEET.replace("4800", "4.8"), "memory_gb_per_s"),
        (SHEET.replace("4800", "nan"), "memory_gb_per_s"),
        (SHEET + "watts = 700", "unknown field `watts`"),
        (SHEET.replace("4800", "4,800"), "line 2"),
    ],
)
def test_a_bad_sheet_is_refused_with_its_cause(sheet, text, cause):
    with pytest.raises(api.UsageError, match=f"mine.toml.*{cause}"):
        find_card(sheet(text))
