"""One wording, for every store and source, of a file that is not the one that was indexed."""

import logging

from batchserver.core.errors import SourceChanged

logger = logging.getLogger(__name__)

_FIX = "restore it, or index the source again (`batchserver index`) and restart the server"


def changed_file(url: str, what: str) -> SourceChanged:
    return SourceChanged(f"{url} {what}; {_FIX}")


def missing_file(url: str) -> SourceChanged:
    return changed_file(url, "is missing")


def resized_file(url: str, size: int, expected: int | None) -> SourceChanged:
    before = "fewer than" if expected is None else f"not the {expected} that it had"
    return changed_file(url, f"has {size} bytes, {before} when it was indexed")


class StampWatch:
    """Warns of the first file that was written again at its old size.

    That is no error, because a copy or a `touch` changes a stamp too, and must not end a run.
    """

    def __init__(self) -> None:
        self._warned = False

    def check(self, url: str, stamp: str, indexed: str | None) -> None:
        if indexed not in (None, stamp) and not self._warned:
            self._warned = True
            logger.warning(
                "%s has another time or ETag than when it was indexed (other files may too); "
                "if its content differs, restore it or give the source a new `version`",
                url,
            )


def rewritten_file(url: str) -> SourceChanged:
    return SourceChanged(
        f"{url} has changed since the server started: it has another modification time or ETag; "
        "restart the server, or create the LocalLoader again, to read the file as it is now"
    )
