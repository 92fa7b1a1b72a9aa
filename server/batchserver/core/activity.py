"""A sign of life from long work, such as a scan, by which an advancing start is told from a hung one."""

# On a busy machine, even an import can go some seconds without a sign of work.
LEAST_START_PATIENCE_SECONDS = 10

_count = 0


def note_activity() -> None:
    """Call it after each step of the work. It is cheap enough for every record."""
    global _count
    # Racing threads may lose a step, which does no harm: only a change is looked for.
    _count += 1


def activity() -> int:
    """A number that changes whenever work in this process has advanced."""
    return _count
