"""The commands' logging and progress bars, as text or as lines of JSON on standard error."""

import json
import logging
import re
import sys
import time
from datetime import datetime, timezone
from typing import Any

from tqdm import tqdm

from batchserver.config.schema import Config

logger = logging.getLogger("batchserver")

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_PROGRESS_LINE_SECONDS = 5


def printable(text: str) -> str:
    """Escape control characters and indent further lines, so that a name cannot forge terminal output."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text).replace("\n", "\n  ")


class _Text(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = "" if record.levelno == logging.INFO else f"{record.levelname} "
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {level}{printable(super().format(record))}"


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds")
        entry = {"time": when, "level": record.levelname.lower(), "pid": record.process}
        return json.dumps({**entry, "logger": record.name, "message": super().format(record)})


def configure_logging(log_format: str = "text") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if log_format == "json" else _Text())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(log_format == "json")
    logger.setLevel(logging.INFO)


def announce(message: str) -> None:
    """Print a line in the log's format, but to standard output, where scripts can wait for it."""
    record = logger.makeRecord(logger.name, logging.INFO, "", 0, message, (), None)
    print(logging.getLogger().handlers[0].format(record), flush=True)


def show_notices(config: Config) -> None:
    """Log the sources' notices prominently, for example that a source serves generated images."""
    notices = [entry.source.notice() for dataset in config.datasets.values() for entry in dataset.sources]
    rule = "!" * 80
    for notice in dict.fromkeys(filter(None, notices)):
        if config.server.log_format == "text":
            logger.warning("\n%s\n%s\n%s", rule, notice, rule)
        else:
            logger.warning("%s", notice)


class ProgressBar:
    """Shows progress as a bar on a terminal, and otherwise as a log line every few seconds."""

    def __init__(self, log_format: str, doing: str = "indexing", unit: str = "parts") -> None:
        self._doing = doing
        self._unit = unit
        self._draws_bar = log_format == "text" and sys.stderr.isatty()
        self._bar: Any = None
        self._logged_at = 0.0

    def __call__(self, label: str, done: int, total: int) -> None:
        if self._draws_bar:
            if self._bar is None:
                self._bar = tqdm(
                    desc=f"{self._doing} {label}", total=total, initial=done, unit=f" {self._unit}"
                )
            self._bar.update(done - self._bar.n)
            if done == total:
                self._close_bar()
        elif done == total or time.monotonic() > self._logged_at + _PROGRESS_LINE_SECONDS:
            self._logged_at = time.monotonic()
            logger.info("%s %s: %s of %s %s", self._doing, label, f"{done:,}", f"{total:,}", self._unit)

    def print(self, line: str) -> None:
        """Print a line to standard output, above the bar."""
        tqdm.write(line, file=sys.stdout)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *exception: object) -> None:
        self._close_bar()

    def _close_bar(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar = None
