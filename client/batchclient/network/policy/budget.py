"""The token bucket that limits attempts which may be wasted: trials, hedges and rescues.

Each such attempt borrows a token, and returns it if it delivers the batch. Every twenty delivered batches
earn one new token. So useful attempts cost nothing, and wasted trials and hedges add about 5% at most to the
load of a fleet that is overloaded or half broken.

The run cannot continue without its rescues, so they may borrow from an empty bucket. That debt is limited,
and is paid off at a fixed rate, which limits the rate of rescues when every server fails.
"""

from enum import Enum, auto

_TOKENS_PER_BATCH = 0.05
_MAX_SAVED = 4.0
_MAX_DEBT = 16.0
_DEBT_PAID_PER_SECOND = 20.0


class Purpose(Enum):
    """Why an attempt needs a token.

    The value is the balance that must remain after borrowing, so that less urgent attempts cannot use up the
    tokens of more urgent ones.
    """

    TRIAL = 1.0
    """The attempt tests whether a suspect server has recovered."""
    HEDGE = 0.0
    """The attempt duplicates one that is late."""
    RESCUE = -_MAX_DEBT
    """No attempt in flight is likely to deliver the batch. A retry after a failure is a rescue."""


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
        """Return a token. One that was borrowed on credit only reduces the debt, and is never saved."""
        if loan is Loan.FROM_SAVINGS:
            self._saved = min(_MAX_SAVED, self._saved + 1)
        elif loan is Loan.ON_CREDIT:
            self._debt = max(0.0, self._debt - 1)

    def earn(self) -> None:
        self._saved = min(_MAX_SAVED, self._saved + _TOKENS_PER_BATCH)
