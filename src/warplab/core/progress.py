"""Progress output on stderr: a bar on a terminal, and plain lines otherwise."""

import logging
import time
from types import TracebackType
from typing import Self

from tqdm import tqdm

logger = logging.getLogger(__name__)


LOG_INTERVAL_SECONDS = 10


class Progress:
    """Displays the completed fraction, the throughput and the remaining time."""

    def __init__(self, label: str, unit: str = "images", start: float = 0.0) -> None:
        self.label, self.unit, self.start = label, unit, start
        self.start_time = self.last_print_time = time.monotonic()
        self.bar = tqdm(
            desc=label,
            total=1.0,
            initial=start,
            leave=False,
            disable=None,  # None disables the bar unless stderr is a terminal
            bar_format="{desc} {percentage:3.0f}%|{bar}|{postfix}",
        )

    def restart(self, fraction: float) -> None:
        """Restart timing at `fraction`, so that warm-up does not distort the time estimate."""
        self.start, self.start_time = fraction, time.monotonic()

    def update(self, fraction: float, count: int, note: str = "") -> None:
        """Report the completed `fraction` and the `count` of units done since timing began."""
        now = time.monotonic()
        elapsed = max(now - self.start_time, 1e-9)
        remaining = tqdm.format_interval(
            elapsed * (1 - fraction) / max(fraction - self.start, 1e-9)
        )
        text = f"{count / elapsed:,.0f} {self.unit}/s, {remaining} left"
        if note:
            text += f", {note}"
        if not self.bar.disable:
            self.bar.set_postfix_str(text, refresh=False)
            self.bar.update(min(fraction, 1.0) - self.bar.n)
        elif now - self.last_print_time >= LOG_INTERVAL_SECONDS:
            self.last_print_time = now
            logger.info(f"{self.label} {fraction:.0%}, {text}")

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.bar.close()
