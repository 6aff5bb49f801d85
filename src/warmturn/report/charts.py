"""What all charts share: their widths and their colours."""

import colorsys
from collections.abc import Iterable
from dataclasses import dataclass, field

# In pixels. The page scales a chart to the room that it has.
FULL_WIDTH = 1080
HALF_WIDTH = 526

_COLOURS = (
    *("#7b5ea7", "#2a7f9e", "#d9622b", "#4c9141", "#b23a68", "#6b6b6b"),
    *("#e0b000", "#14246e", "#35d0c5", "#f58fc6", "#6b3a10", "#a6d840"),
)
_GOLDEN_RATIO = 0.618034


@dataclass(frozen=True)
class Chart:
    title: str
    # None where nothing was measured.
    svg: str | None
    # Colours by name.
    legend: dict[str, str] = field(default_factory=dict)


def colour_of(index: int) -> str:
    if index < len(_COLOURS):
        return _COLOURS[index]
    # Steps of the golden ratio never return to a hue.
    hue = index * _GOLDEN_RATIO % 1
    lightness = (0.3, 0.45, 0.6)[index % 3]
    channels = colorsys.hls_to_rgb(hue, lightness, 0.7)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def legend_of(names: Iterable[str]) -> dict[str, str]:
    return {name: colour_of(index) for index, name in enumerate(names)}


def shortened(label: str, most_characters: int) -> str:
    """Keeps the label's end, since that is where paths and addresses differ."""
    if len(label) <= most_characters:
        return label
    return "…" + label[1 - most_characters :]
