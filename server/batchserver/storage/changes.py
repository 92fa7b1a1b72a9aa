"""One wording, for every store and source, of a file that is not the one that was indexed."""

from batchserver.errors import SourceChanged

_FIX = "restore it, or index the source again (`batchserver index`) and restart the server"


def changed_file(url: str, what: str) -> SourceChanged:
    return SourceChanged(f"{url} {what}; {_FIX}")


def missing_file(url: str) -> SourceChanged:
    return changed_file(url, "is missing")


def resized_file(url: str, size: int, expected: int | None) -> SourceChanged:
    before = "fewer than" if expected is None else f"not the {expected} that it had"
    return changed_file(url, f"has {size} bytes, {before} when it was indexed")
