"""Lines, marks and bars between two axes, drawn as SVG. ElementTree escapes every label."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias
from xml.etree import ElementTree

from warmturn.report.axes import Axis

# An x and a y, in the axes' units.
Position: TypeAlias = tuple[float, float]

# Paths around a mark's centre: a circle, a square, a triangle, a diamond, and three more triangles.
MARK_SHAPES = (
    "m-4 0a4 4 0 1 0 8 0a4 4 0 1 0-8 0z",
    "m-3.5-3.5h7v7h-7z",
    "m0-4.5l4.5 8h-9z",
    "m0-5l5 5-5 5-5-5z",
    "m0 4.5l4.5-8h-9z",
    "m-4.5 0l8-4.5v9z",
    "m4.5 0l-8-4.5v9z",
)

_LABEL_COLOUR = "#5b6370"
_AXIS_COLOUR = "#b4b9c1"
_GRID_COLOUR = "#eceef1"

# These are in pixels. Only the browser knows how wide a text is, so a character's width is an estimate.
_FONT_SIZE = 12
_CHARACTER_WIDTH = 7
_LINE_HEIGHT = 18
_GAP = 8
_RIGHT_MARGIN = 28


class Plot:
    """One pair of axes, and what has been drawn between them. `height` leaves out the labels below."""

    def __init__(self, width: int, height: int, x_axis: Axis, y_axis: Axis, label_characters: int = 0) -> None:
        """Plots line up if they leave room on their left for the same `label_characters`."""
        self.width = width
        self.group = ElementTree.Element("g", fill="none")
        self._x_axis = x_axis
        self._y_axis = y_axis
        label_characters = max([label_characters, *map(len, y_axis.ticks.values())])
        self._left = 2 * _GAP + _CHARACTER_WIDTH * label_characters
        self._right = width - _RIGHT_MARGIN
        self._top = _GAP
        self._bottom = _GAP + height
        self._draw_grid()
        self._draw_y_labels()
        self.outer_height = self._draw_x_labels()
        # What is drawn from now on goes in here, above the grid.
        self._data = _add(self.group, "g")

    def line(self, positions: Iterable[Position], colour: str) -> None:
        path = "M" + "L".join(map(self._pixels, positions))
        _add(self._data, "path", d=path, stroke=colour, stroke_width=2, stroke_linejoin="round")

    def marks(self, positions: Iterable[Position], colour: str, shape: str = MARK_SHAPES[0]) -> None:
        """Marks are hollow, so that those which coincide stay in sight."""
        path = "".join(f"M{self._pixels(position)}{shape}" for position in positions)
        _add(self._data, "path", d=path, stroke=colour, stroke_width=1.5)

    def error_bar(self, x: float, low: float, high: float, colour: str) -> None:
        ends = [self._pixels((x, low)), self._pixels((x, high))]
        caps = "".join(f"M{end}m-4 0h8" for end in ends)
        _add(self._data, "path", d=f"M{ends[0]}L{ends[1]}{caps}", stroke=colour)

    def columns(self, tops: Iterable[Position], width: float, colour: str) -> None:
        """Draws a column from the x axis up to each position."""
        path = "".join(f"M{self._pixels(top)}V{self._bottom}" for top in tops)
        _add(self._data, "path", d=path, stroke=colour, stroke_width=f"{self._x(width) - self._x(0):.2f}")

    def spans(self, by_row: Mapping[int, Iterable[tuple[int, int]]], unit: float, colour: str) -> None:
        """Draws bars along rows that are 1 apart on the y axis. Each has a start and an end, in whole `unit`s of x.

        There may be tens of thousands, so they are written as those short numbers, and the browser scales them.
        """
        path = "".join(f"M{start} {row}h{end - start}" for row, spans in by_row.items() for start, end in spans)
        origin = self._pixels((0, 0))
        scale = f"{self._x(unit) - self._x(0):g} {self._y(1) - self._y(0):g}"
        _add(
            self._data, "path", d=path, stroke=colour, stroke_width=0.8, transform=f"translate({origin}) scale({scale})"
        )

    def reference_line(self, y: float) -> None:
        path = f"M{self._left} {self._y(y):.1f}H{self._right}"
        _add(self._data, "path", d=path, stroke=_LABEL_COLOUR, stroke_dasharray="5 4")

    def hide_what_is_below_the_axis(self) -> None:
        # Ids hold for the whole page. Plots share this one only if they would clip alike.
        name = f"above-{self.width}-{self._bottom}"
        _add(_add(self.group, "clipPath", id=name), "rect", width=self.width, height=self._bottom)
        self._data.set("clip-path", f"url(#{name})")

    def _x(self, value: float) -> float:
        return self._left + self._x_axis.share_of(value) * (self._right - self._left)

    def _y(self, value: float) -> float:
        return self._bottom - self._y_axis.share_of(value) * (self._bottom - self._top)

    def _pixels(self, position: Position) -> str:
        return f"{self._x(position[0]):.1f} {self._y(position[1]):.1f}"

    def _draw_grid(self) -> None:
        lines = []
        if self._x_axis.has_grid:
            lines += [f"M{self._x(value):.1f} {self._top}V{self._bottom}" for value in self._x_axis.ticks]
        if self._y_axis.has_grid:
            lines += [f"M{self._left} {self._y(value):.1f}H{self._right}" for value in self._y_axis.ticks]
        _add(self.group, "path", d="".join(lines), stroke=_GRID_COLOUR)
        _add(self.group, "path", d=f"M{self._left} {self._top}V{self._bottom}H{self._right}", stroke=_AXIS_COLOUR)

    def _draw_y_labels(self) -> None:
        for value, label in self._y_axis.ticks.items():
            self._label(label, self._left - _GAP, self._y(value), anchor="end")

    def _draw_x_labels(self) -> int:
        """Returns where they end, from the top of the plot."""
        ticks = self._x_axis.ticks
        widest = _CHARACTER_WIDTH * max(map(len, ticks.values()), default=0)
        are_crowded = widest * len(ticks) > self._right - self._left
        y = self._bottom + _FONT_SIZE
        for value, label in ticks.items():
            if are_crowded:
                self._label(label, self._x(value), y, anchor="end", degrees=-60)
            elif label:
                self._label(label, self._x(value), y, anchor="middle")
        if not widest:
            return self._bottom
        y += widest if are_crowded else 0
        if self._x_axis.title:
            y += _LINE_HEIGHT
            self._label(self._x_axis.title, (self._left + self._right) / 2, y, anchor="middle")
        return y + _FONT_SIZE

    def _label(self, text: str, x: float, y: float, anchor: str, degrees: int = 0) -> None:
        place = f"translate({x:.1f} {y:.1f}) rotate({degrees})"
        _add(self.group, "text", transform=place, dy="0.35em", text_anchor=anchor, fill=_LABEL_COLOUR).text = text


def svg_of(plots: Sequence[Plot]) -> str:
    """Returns one picture of the plots, each below the last."""
    picture = ElementTree.Element("svg", {"role": "img", "font-size": str(_FONT_SIZE)})
    top = 0
    for plot in plots:
        _add(picture, "g", transform=f"translate(0 {top})").append(plot.group)
        top += plot.outer_height
    picture.set("viewBox", f"0 0 {plots[0].width} {top}")
    return ElementTree.tostring(picture, encoding="unicode")


def _add(parent: ElementTree.Element, tag: str, **attributes: object) -> ElementTree.Element:
    spelt = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    return ElementTree.SubElement(parent, tag, spelt)
