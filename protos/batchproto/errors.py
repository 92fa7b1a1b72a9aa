"""The errors of the batch codec and of saved cursors."""


class Unsendable(TypeError):
    """A batch contains a value that cannot be encoded."""


class Malformed(ValueError):
    """Received bytes are truncated, damaged or inconsistent."""


class UnusableCursor(ValueError):
    """A saved cursor is damaged, or belongs to other data or another order."""
