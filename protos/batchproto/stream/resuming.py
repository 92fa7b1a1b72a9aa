"""Fitting a saved cursor to the dataset that the servers have now."""

from dataclasses import replace

from batchproto.errors import UnusableCursor
from batchproto.stream.checkpoint import Checkpoint, MixedSource, Stream
from batchproto.stream.mixing import counts
from batchproto.stream.schedule import Place


def resume(saved: Checkpoint, now: Stream, *, forgive: bool) -> tuple[Stream, Place]:
    """The stream and place to go on from. With `forgive`, a mismatch only finishes the epoch."""
    old, place = saved.stream, saved.place
    now = replace(now, seed=old.seed)
    shares = _saved_shares(old, place, now)
    problems = _differences(old, now, shares)
    if problems and not forgive:
        raise UnusableCursor(
            f"the cursor (of dataset {saved.dataset!r}) does not fit the server's dataset: "
            f"{'; '.join(problems)}. Restore what changed, or pass on_mismatch='next_epoch' to go on from "
            "the start of the next epoch"
        )
    was_finished = place.position >= old.length and not place.accumulated
    if problems or was_finished or (place.position > now.length != old.length):
        place = replace(place, position=now.length, accumulated=0, accumulating_to=0)
    if not now.mixture:
        return now, place
    if not problems and _weights(old) == _weights(now):
        return replace(now, mixture=_continued(now, {s.name: s for s in old.mixture}, old.order)), place
    place = replace(place, origin=-place.position, drawn=0)
    return replace(now, mixture=_continued(now, shares, old.order)), place


def _weights(stream: Stream) -> dict[str, int]:
    return {share.name: share.weight for share in stream.mixture if share.weight}


def _saved_shares(old: Stream, place: Place, now: Stream) -> dict[str, MixedSource]:
    """Each source of the cursor, with all that has been taken from it."""
    if not old.mixture:
        # A dataset's only source has become part of a mixture.
        heir = next((share for share in now.mixture if share.fingerprint == old.fingerprint), None)
        taken = place.epoch * old.length + min(place.position, old.length)
        return {heir.name: replace(heir, order_key="", taken=taken)} if heir else {}
    weights = _weights(old)
    turns = dict(zip(weights, counts(list(weights.values()), place.drawn // old.unit), strict=True))
    return {s.name: replace(s, taken=s.taken + turns.get(s.name, 0) * old.unit) for s in old.mixture}


def _continued(now: Stream, saved: dict[str, MixedSource], saved_order: str) -> tuple[MixedSource, ...]:
    # A source that has left the config rests, so that it can come back where it stopped.
    shares = {name: replace(share, weight=0) for name, share in saved.items()}
    shares |= {share.name: share for share in now.mixture}
    for name, before in saved.items():
        share, taken = shares[name], before.taken
        if share.fingerprint != before.fingerprint or now.order != saved_order:
            taken = -(-taken // before.length) * share.length
        shares[name] = replace(share, order_key=before.order_key, taken=taken - taken % now.unit)
    return tuple(shares[name] for name in sorted(shares))


def _differences(old: Stream, now: Stream, shares: dict[str, MixedSource]) -> list[str]:
    problems = []
    if old.order != now.order:
        problems.append(f"the order was {old.order!r} and is now {now.order!r}")
    if not now.mixture:
        if old.mixture:
            problems.append("it was a mixture and is now one source")
        elif old.fingerprint != now.fingerprint:
            problems.append(_other_records("the dataset", old, now))
        elif old.length != now.length and not problems:
            problems.append(f"an epoch had {old.length:,} samples and now has {now.length:,}")
    elif not shares.keys() & {share.name for share in now.mixture}:
        problems.append("none of its sources is in the mixture")
    for share in now.mixture:
        if share.name in shares and shares[share.name].fingerprint != share.fingerprint:
            problems.append(_other_records(f"source {share.name!r}", shares[share.name], share))
    known = {share.fingerprint: name for name, share in shares.items()}
    for share in now.mixture:
        former = known.get(share.fingerprint)
        if former and share.name not in shares and former not in {s.name for s in now.mixture}:
            problems.append(f"source {former!r} has been renamed {share.name!r}")
    return problems


def _other_records(what: str, old: Stream | MixedSource, now: Stream | MixedSource) -> str:
    return (
        f"{what} has other records (length {old.length:,} and fingerprint {old.fingerprint} then, "
        f"{now.length:,} and {now.fingerprint} now)"
    )
