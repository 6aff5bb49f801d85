"""The leading layouts' attainment against load: as a picture for the page, and as text for the terminal."""

from warmturn.plan_formats.ranking import Ranked, Ranking
from warmturn.report.axes import axis_from_zero, linear_axis, number_label, share_label
from warmturn.report.charts import FULL_WIDTH, Chart, legend_of
from warmturn.report.section import format_rate
from warmturn.report.svg import MARK_SHAPES, Plot, svg_of

_TEXT_COLUMNS = 64
_TEXT_ROWS = 11
_TEXT_MARKS = "ABCDEF"


def attainment_chart(ranking: Ranking) -> Chart:
    candidates = _charted(ranking)
    target = ranking.settings["attainment"]
    # Only what is near the target decides a plan.
    allowed_misses = max(1 - target, 0.001)
    attainment_axis = linear_axis(max(0, 1 - 3 * allowed_misses), 1 + allowed_misses / 10, share_label)
    plot = Plot(FULL_WIDTH, 300, axis_from_zero(_highest_rate(candidates), number_label), attainment_axis)
    plot.hide_what_is_below_the_axis()
    plot.reference_line(target)
    legend = legend_of(candidate.in_words for candidate in candidates)
    for candidate, shape in zip(candidates, MARK_SHAPES, strict=False):
        curve = [(trial.sessions_per_hour, trial.attainment) for trial in candidate.trials]
        plot.line(curve, legend[candidate.in_words])
        plot.marks(curve, legend[candidate.in_words], shape)
    return Chart("Turns on target against sessions an hour, simulated", svg_of([plot]), legend)


def text_chart(ranking: Ranking) -> str:
    candidates = _charted(ranking)
    target = ranking.settings["attainment"]
    lowest = 1 - min(1.0, 2.5 * (1 - target))
    # A little more than the highest, which then falls in the last column.
    end_rate = _highest_rate(candidates) * 1.001
    last_row = _TEXT_ROWS - 1

    def row_of(attainment: float) -> int:
        return min(round((1 - attainment) / (1 - lowest) * last_row), last_row)

    rows = [[" "] * _TEXT_COLUMNS for _ in range(_TEXT_ROWS)]
    rows[row_of(target)] = ["-"] * _TEXT_COLUMNS
    marked = list(zip(_TEXT_MARKS, candidates, strict=False))
    # The winner goes last, so that no other mark hides its own.
    for mark, candidate in reversed(marked):
        for trial in candidate.trials:
            column = int(trial.sessions_per_hour / end_rate * _TEXT_COLUMNS)
            rows[row_of(trial.attainment)][column] = mark

    labels = {0: "100%", last_row: f"<={lowest:.1%}", row_of(target): f"{target:.1%}"}
    lines = ["Attainment against load, in short simulated runs"]
    for index, row in enumerate(rows):
        lines.append(labels.get(index, "").rjust(8) + " |" + "".join(row).rstrip())
    lines.append("+".rjust(10) + "-" * _TEXT_COLUMNS)
    lines.append("0".rjust(10) + f"{format_rate(end_rate)} sessions an hour".rjust(_TEXT_COLUMNS))
    lines += [f"{mark:>10} {candidate.in_words}" for mark, candidate in marked]
    return "\n".join(lines)


def _charted(ranking: Ranking) -> list[Ranked]:
    """Returns the first three candidates, and the best of each mechanism."""
    charted = ranking.candidates[:3]
    for candidate in ranking.candidates[3:]:
        if all(other.mechanism != candidate.mechanism for other in charted):
            charted.append(candidate)
    return charted


def _highest_rate(candidates: list[Ranked]) -> float:
    return max(trial.sessions_per_hour for candidate in candidates for trial in candidate.trials)
