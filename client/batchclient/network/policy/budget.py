"""The one budget for every request that may be wasted: retries, hedges, and trials of suspect servers.

Each borrows a token, and gives it back if it delivers its batch. Twenty delivered batches earn one token. So
a fleet that is overloaded or half broken gets at most 5% of needless work, while requests that do help cost
nothing. A request that the run cannot do without may go into debt, which time pays off.
"""

from enum import Enum, auto

_TOKENS_PER_BATCH = 0.05
_MAX_SAVED = 4.0
_MAX_DEBT = 16.0
_DEBT_PAID_PER_SECOND = 20.0


class Purpose(Enum):
    """Each with the balance that it must leave, so that the less urgent cannot use up the tokens."""

    TRIAL = 1.0
    """Finds out whether a suspect server has recovered."""
    HEDGE = 0.0
    """Doubles a request that is late."""
    RESCUE = -_MAX_DEBT
    """Nothing else under way is likely to bring the batch."""


class Loan(Enum):
    FROM_SAVINGS = auto()
    ON_CREDIT = auto()


class Budget:
    def __init__(self) -> None:
        self._saved = _MAX_SAVED
        self._debt = 0.0
        self._paid_at = 0.0

    def allows(self, now: float, purpose: Purpose) -> bool:
        self._debt = max(0.0, self._debt - (now - self._paid_at) * _DEBT_PAID_PER_SECOND)
        self._paid_at = now
        return self._saved - self._debt - 1 >= purpose.value

    def borrow(self) -> Loan:
        if self._saved >= 1:
            self._saved -= 1
            return Loan.FROM_SAVINGS
        self._debt += 1
        return Loan.ON_CREDIT

    def give_back(self, loan: Loan | None) -> None:
        """A debt that time has paid already must not turn into savings."""
        if loan is Loan.FROM_SAVINGS:
            self._saved = min(_MAX_SAVED, self._saved + 1)
        elif loan is Loan.ON_CREDIT:
            self._debt = max(0.0, self._debt - 1)

    def earn(self) -> None:
        self._saved = min(_MAX_SAVED, self._saved + _TOKENS_PER_BATCH)
