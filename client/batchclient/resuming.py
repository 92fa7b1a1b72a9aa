"""Loads a saved cursor, and applies `on_mismatch` if the servers' dataset differs from the cursor's.

    raise          Raise `CursorMismatch`.
    next_epoch     Drop the rest of the epoch, and continue with the servers' dataset.
    finish_epoch   Finish the epoch on the cursor's snapshots, then switch to the servers' dataset.

The error lists the config overrides under which the cursor would fit, if there are any. They pin the cursor's
snapshots if the servers still have them. Otherwise, for a cursor of an earlier release, they restore the
defaults that have changed since, because a default can select other records or another order.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from batchclient.cursor import Cursor, EpochPlan
from batchclient.errors import CursorMismatch, LoaderError, LoaderTimeout
from batchclient.options import OnMismatch
from batchclient.tracker import CursorTracker
from batchproto.errors import UnusableCursor
from batchproto.stream.checkpoint import Checkpoint
from batchproto.stream.resuming import mismatches, resume
from batchproto.stream.schedule import Layout, Place
from batchproto.stream.settings import NOT_SET, changes_since, override_lines
from batchproto.stream.streams import described_snapshots, replicas_in, snapshot_in, with_replicas

logger = logging.getLogger("batchclient")

PlanFor = Callable[[Mapping[str, str]], EpochPlan]
"""Asks the servers for the plan on these snapshots. Sources that are left out get their newest."""

_UNSET = {NOT_SET, "null"}
_FINISH_EPOCH = (
    "loader.load_state_dict(state, on_mismatch='finish_epoch') finishes the epoch on the cursor's records, "
    "then moves to the new ones"
)
_NEXT_EPOCH = (
    "loader.load_state_dict(state, on_mismatch='next_epoch') drops the rest of the epoch and starts the next"
)


def resumed_cursor(tracker: CursorTracker, state: Mapping[str, Any], on_mismatch: OnMismatch) -> Cursor:
    """Return the cursor that continues from `state`, or raise `CursorMismatch`."""
    try:
        saved = Checkpoint.from_dict(state)
    except UnusableCursor as error:
        raise CursorMismatch(str(error)) from None
    cursor = tracker.ready_cursor()
    newest = cursor.plan.successor or cursor.plan
    current = tracker.session.plan_of(newest.description, cursor.ranks)
    plan = _plan_to_resume(saved, current, on_mismatch, partial(tracker.session.ask_for_plan, cursor.ranks))
    _warn_of_other_settings(saved, plan)
    stream, place = resume(saved.stream, saved.place, plan.stream)
    plan = replace(plan, stream=stream, layout=_resumed_layout(saved, plan.layout))
    return cursor.load(plan, place, saved.history, saved.earlier_settings_after_resume(plan.description))


def _plan_to_resume(
    saved: Checkpoint, current: EpochPlan, on_mismatch: OnMismatch, plan_for: PlanFor
) -> EpochPlan:
    """`current` is the newest dataset that the loader has seen, with its stream at the beginning."""
    replicas = replicas_in(saved.stream.fingerprint)
    if replicas and replicas_in(current.stream.fingerprint) not in (0, replicas):
        # A sampler's order depends on its number of ranks, so the run keeps the one with which it began.
        try:
            current = plan_for({"": with_replicas(current.stream.fingerprint, replicas)})
        except LoaderTimeout:
            raise
        except LoaderError as error:
            if on_mismatch != "next_epoch":
                raise _mismatch(saved, [str(error)], [_NEXT_EPOCH], "") from None
    if on_mismatch == "finish_epoch" and mismatches(saved.stream, current.stream):
        current = plan_for({})  # The data may have grown again since the loader's first use.
    problems = mismatches(saved.stream, current.stream)
    if not problems:
        return current
    if on_mismatch == "raise":
        raise _refusal(saved, current, plan_for, problems)
    if on_mismatch == "finish_epoch":
        return _plan_to_finish(saved, current, plan_for, problems)
    _refuse_relabelling(saved, current, plan_for)
    return current


def _refusal(saved: Checkpoint, current: EpochPlan, plan_for: PlanFor, problems: list[str]) -> CursorMismatch:
    own = _own_snapshots(saved, current)
    on_own_snapshots = _plan_on_own_snapshots(saved, current, plan_for)
    if on_own_snapshots and not mismatches(saved.stream, on_own_snapshots.stream):
        pins = [
            f"{source.config_key}.snapshot='{snapshot_in(own[source.name])}'"
            for source in current.description.sources
            if source.name in own
        ]
        advice = (
            f"To stay on the cursor's records, add to the config or the command line:{override_lines(pins)}"
        )
        return _mismatch(saved, problems, [_FINISH_EPOCH, _NEXT_EPOCH], advice)
    return _mismatch(saved, problems, [_NEXT_EPOCH], _advice_on_old_defaults(saved, current))


def _advice_on_old_defaults(saved: Checkpoint, current: EpochPlan) -> str:
    description = current.description
    if saved.release:
        changes = changes_since(saved.settings_at(saved.place.step, description), description)
        lines = override_lines(change.override for change in changes)
    else:
        lines = override_lines(description.old_defaults.values())
    return lines and (
        "The run began under defaults that have since changed. If its config and data are the same, it goes "
        f"on as it was with these added to the config or the command line:{lines}"
    )


def _warn_of_other_settings(saved: Checkpoint, plan: EpochPlan) -> None:
    then = saved.settings_at(saved.place.step, plan.description)
    # A new revision is a change of code, which no config can undo. A script's own DataLoader has no factory.
    changes = [
        change
        for change in changes_since(then, plan.description)
        if change.key != "revision" and not (change.key == "factory" and {change.then, change.now} & _UNSET)
    ]
    if not changes:
        return
    lines = override_lines(change.override for change in changes)
    logger.warning(
        "the cursor of dataset %r was saved under other pipeline settings: %s. The same samples follow, as "
        "the new settings make them%s",
        saved.dataset,
        "; ".join(map(str, changes)),
        lines and f". To keep the old defaults, add to the config or the command line:{lines}",
    )


def _plan_on_own_snapshots(saved: Checkpoint, current: EpochPlan, plan_for: PlanFor) -> EpochPlan | None:
    """Return the plan on the saved cursor's snapshots, if they differ and the servers still have them."""
    own = _own_snapshots(saved, current)
    try:
        return plan_for(described_snapshots(current.description) | own) if own else None
    except LoaderError:
        return None


def _resumed_layout(saved: Checkpoint, layout: Layout) -> Layout:
    """Keep the unsplit tail of a run from release 0.2.0 or earlier, unless its ranks had unequal steps."""
    unsplit = replace(layout, tail="keep")
    was_unsplit = layout.tail == "split" and saved.history and saved.history[-1].layout == unsplit
    is_even = unsplit.has_equal_steps(Place()) and unsplit.has_equal_steps(saved.place)
    return unsplit if was_unsplit and is_even else layout


def _plan_to_finish(
    saved: Checkpoint, current: EpochPlan, plan_for: PlanFor, problems: list[str]
) -> EpochPlan:
    """Return the plan on the cursor's own snapshots, with the servers' dataset as its successor."""
    own = _own_snapshots(saved, current)
    old_defaults = _advice_on_old_defaults(saved, current)
    if not own:
        raise _mismatch(saved, problems, [_NEXT_EPOCH], old_defaults)
    chosen_before = _successor_chosen_before(saved, current, plan_for)
    try:
        plan = plan_for(described_snapshots(current.description) | own)
    except LoaderTimeout:
        raise
    except LoaderError as error:
        raise _mismatch(
            saved, [*problems, f"its snapshot cannot be served ({error})"], [_NEXT_EPOCH], old_defaults
        ) from None
    if remaining := mismatches(saved.stream, plan.stream):
        raise _mismatch(saved, remaining, [_NEXT_EPOCH], old_defaults)

    # `relabelling` compares a plan's labels with those of the server's newest snapshots. If it is equal for
    # two plans, they have the same labels.
    relabelling = plan.description.relabelling
    successor = current
    if chosen_before and chosen_before.description.relabelling == relabelling:
        successor = chosen_before
    if successor.description.relabelling != relabelling:
        refusal = (
            f"dataset {saved.dataset!r} cannot move to its new records after epoch {saved.place.epoch}: "
            f"{relabelling or successor.description.relabelling}"
        )
        logger.warning("the run will stop at this epoch's end: %s", refusal)
        successor = replace(successor, refusal=refusal)
    return replace(plan, successor=successor)


def _refuse_relabelling(saved: Checkpoint, current: EpochPlan, plan_for: PlanFor) -> None:
    """Raise if switching to the servers' dataset would change the label of a class."""
    # "next_epoch" is how a run continues when its snapshot is gone, so the check is skipped in that case.
    plan = _plan_on_own_snapshots(saved, current, plan_for)
    if plan and (relabelling := plan.description.relabelling):
        raise CursorMismatch(
            f"dataset {saved.dataset!r} cannot move to its new records: {relabelling}. To train with the new "
            "labels, load no cursor, and choose the epoch with loader.set_epoch"
        )


def _own_snapshots(saved: Checkpoint, current: EpochPlan) -> dict[str, str]:
    """Return the cursor's snapshot of each source whose records have changed."""
    now = described_snapshots(current.description)
    return {name: then for name, then in saved.stream.snapshots.items() if now.get(name, then) != then}


def _successor_chosen_before(saved: Checkpoint, current: EpochPlan, plan_for: PlanFor) -> EpochPlan | None:
    """Return the successor that an earlier resume in this epoch chose, if it is no longer the newest."""
    now = described_snapshots(current.description)
    chosen = dict(saved.next_snapshots)
    wanted = {name: chosen.get(name, fingerprint) for name, fingerprint in now.items()}
    if wanted == now:
        return None
    try:
        plan = plan_for(wanted)
    except LoaderTimeout:
        raise
    except LoaderError as error:
        logger.warning("the next epoch has the newest records, not those that the cursor names: %s", error)
        return None
    return plan if mismatches(saved.stream, plan.stream) else None


def _mismatch(saved: Checkpoint, problems: list[str], ways_on: list[str], advice: str) -> CursorMismatch:
    message = (
        f"the cursor (of dataset {saved.dataset!r}) does not fit the server's dataset: "
        f"{'; '.join(problems)}. Restore what changed, or go on: {'; '.join(ways_on)}"
    )
    return CursorMismatch(f"{message}. {advice}" if advice else message)
