"""What an agent's client does when it is refused: it comes back when it was told to, and in the end gives up."""

# A client that is told to stay away for longer gives up at once.
LONGEST_RETRY_AFTER_S = 600.0


class Attempts:
    """The sends of one request. It has no clock, and is given times from any."""

    __slots__ = ("_max_retries", "first_sent_s", "has_given_up", "last_sent_s", "retries", "waited_s")

    def __init__(self, max_retries: int) -> None:
        self._max_retries = max_retries
        # The first send brings it to 0.
        self.retries = -1
        self.has_given_up = False
        self.first_sent_s = 0.0
        self.last_sent_s = 0.0
        # From the first send until it was let in or given up.
        self.waited_s = 0.0

    @property
    def is_sent(self) -> bool:
        return self.retries >= 0

    def note_sent(self, now_s: float) -> None:
        if not self.is_sent:
            self.first_sent_s = now_s
        self.last_sent_s = now_s
        self.retries += 1

    def note_let_in(self, held_s: float) -> None:
        """`held_s` is for how long the server held the last send."""
        self.waited_s = self.last_sent_s - self.first_sent_s + held_s

    def note_refused(self, retry_after_s: float, now_s: float) -> bool:
        """Returns whether it is to be sent again after `retry_after_s`."""
        if self.retries >= self._max_retries or retry_after_s > LONGEST_RETRY_AFTER_S:
            self.give_up(now_s)
        return not self.has_given_up

    def give_up(self, now_s: float) -> None:
        self.has_given_up = True
        self.waited_s = now_s - self.first_sent_s
