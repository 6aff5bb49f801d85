"""Finding stop strings and tool-call tags in text that arrives in pieces."""

from collections.abc import Sequence


class MarkerScanner:
    """Passes text on up to the first of some markers, holding back what may be the start of one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = markers
        self.found: str | None = None
        # What has not been passed on. After a marker is found, it starts with that marker.
        self.held = ""

    def push(self, text: str) -> str:
        self.held += text
        if self.found is not None:
            return ""
        hits = [(index, marker) for marker in self._markers if (index := self.held.find(marker)) >= 0]
        if hits:
            cut, self.found = min(hits)
        else:
            cut = min((self._start_of_partial(marker) for marker in self._markers), default=len(self.held))
        passed = self.held[:cut]
        self.held = self.held[cut:]
        return passed

    def _start_of_partial(self, marker: str) -> int:
        start = self.held.find(marker[0], max(0, len(self.held) - len(marker)))
        while start >= 0 and not marker.startswith(self.held[start:]):
            start = self.held.find(marker[0], start + 1)
        return start if start >= 0 else len(self.held)
