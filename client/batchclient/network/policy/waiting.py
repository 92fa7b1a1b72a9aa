"""The trainer's wait: when to tell the user of it, and when it has lasted too long."""

import math

REPORT_SECONDS = 5.0


class Wait:
    """Only time that the trainer spends blocked, while nothing advances, counts towards `timeout`."""

    def __init__(self, timeout: float) -> None:
        self.timeout = timeout
        self.started_at: float | None = None
        """None while the trainer does not wait."""
        self._ended_at = -math.inf
        self._reported_at = 0.0
        self._advanced_at = 0.0

    def start(self, now: float) -> None:
        self.started_at = now
        self._reported_at = now
        self.advanced(now)

    def end(self, now: float) -> None:
        self.started_at = None
        self._ended_at = now
        self.advanced(now)

    def advanced(self, at: float) -> None:
        self._advanced_at = max(self._advanced_at, at)

    def is_stalled(self, now: float) -> bool:
        return now - self._advanced_at > self.timeout

    def is_starved(self, now: float) -> bool:
        """Whether the trainer waits, or has just done so."""
        return self.started_at is not None or now < self._ended_at + 1

    def is_time_to_report(self, now: float) -> bool:
        """Reports come less and less often."""
        assert self.started_at is not None
        pause = REPORT_SECONDS + (self._reported_at - self.started_at) / 4
        if now - self._reported_at < pause:
            return False
        self._reported_at = now
        return True
