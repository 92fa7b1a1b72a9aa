"""Fitting a saved cursor to the dataset that the servers have now.

A cursor fits if its order and its records are the same. A mixture may also gain, lose or reweigh sources:
its stream then begins anew at the cursor, and each source goes on from what has been taken of it. Until
then a mixture keeps the version of its turns, whichever the config gives to new runs.
"""

from dataclasses import replace

from batchproto.stream.mixing import counts, shuffled_counts
from batchproto.stream.schedule import Place, ceil_divide
from batchproto.stream.streams import MixedSource, Stream, order_of_sources, snapshot_in


def mismatches(old: Stream, now: Stream) -> list[str]:
    """Why the rest of an epoch of `old` cannot be read from `now`. Empty if it can."""
    problems = []
    if order_of_sources(old.order) != order_of_sources(now.order):
        problems.append(f"the order was {old.order!r} and is now {now.order!r}")
    if now.mixture:
        problems += _mixture_mismatches(_sources_so_far(old, Place(), now), now)
    elif old.mixture:
        problems.append("it was a mixture and is now one source")
    elif old.fingerprint != now.fingerprint:
        problems.append(_other_records("the dataset", old, now))
    elif old.length != now.length and not problems:
        problems.append(f"an epoch had {old.length:,} samples and now has {now.length:,}")
    return problems


def resume(old: Stream, place: Place, now: Stream) -> tuple[Stream, Place]:
    """The stream and place to go on from. If there are `mismatches`, the epoch counts as finished."""
    now = replace(now, seed=old.seed)
    fits = not mismatches(old, now)
    sources = _sources_so_far(old, place, now)

    was_finished = place.position >= old.length and not place.accumulated
    is_past_a_new_end = now.length != old.length and place.position > now.length
    if was_finished or is_past_a_new_end or not fits:
        place = replace(place, position=now.length, accumulated=0, accumulating_to=0)
    if not now.mixture:
        return now, place

    if fits and old.weights == now.weights:
        # The same stream goes on, so what its sources had given at its start still holds.
        sources = {source.name: source for source in old.mixture}
        now = replace(now, order=old.order)
    else:
        place = replace(place, origin=-place.position, drawn=0)
    return replace(now, mixture=_continued(sources, old.order, now)), place


def _sources_so_far(old: Stream, place: Place, now: Stream) -> dict[str, MixedSource]:
    """Each source of `old` by its name, with all that has been taken from it up to `place`."""
    if not old.mixture:
        # A dataset's only source may have become part of a mixture, where its records identify it.
        taken = place.epoch * old.length + min(place.position, old.length)
        for source in now.mixture:
            if source.fingerprint == old.fingerprint:
                return {source.name: replace(source, order_key="", taken=taken)}
        return {}
    weights = tuple(old.weights.values())
    total = place.drawn // old.unit
    taken_turns = shuffled_counts(weights, old.seed, total) if old.shuffles_turns else counts(weights, total)
    turns = dict(zip(old.weights, taken_turns, strict=True))
    return {
        source.name: replace(source, taken=source.taken + turns.get(source.name, 0) * old.unit)
        for source in old.mixture
    }


def _continued(saved: dict[str, MixedSource], saved_order: str, now: Stream) -> tuple[MixedSource, ...]:
    """The sources of `now`, each going on from where it stopped."""
    # A source that has left the config rests, so that it can come back where it stopped.
    sources = {name: replace(source, weight=0) for name, source in saved.items()}
    sources |= {source.name: source for source in now.mixture}
    has_same_order = order_of_sources(now.order) == order_of_sources(saved_order)
    for name, before in saved.items():
        source = sources[name]
        taken = before.taken
        if source.fingerprint != before.fingerprint or not has_same_order:
            # Its pass cannot be continued in another permutation, so it starts its next.
            taken = ceil_divide(taken, before.length) * source.length
        sources[name] = replace(source, order_key=before.order_key, taken=taken - taken % now.unit)
    return tuple(sources[name] for name in sorted(sources))


def _mixture_mismatches(saved: dict[str, MixedSource], now: Stream) -> list[str]:
    problems = []
    names = {source.name for source in now.mixture}
    if not saved.keys() & names:
        problems.append("none of its sources is in the mixture")
    for source in now.mixture:
        before = saved.get(source.name)
        if before and before.fingerprint != source.fingerprint:
            problems.append(_other_records(f"source {source.name!r}", before, source))

    # Under a new name a source would start again from its beginning, and repeat samples.
    former_names = {source.fingerprint: name for name, source in saved.items()}
    for source in now.mixture:
        former = former_names.get(source.fingerprint)
        if former and former not in names and source.name not in saved:
            problems.append(f"source {former!r} has been renamed {source.name!r}")
    return problems


def _other_records(what: str, old: Stream | MixedSource, now: Stream | MixedSource) -> str:
    if snapshot_in(old.fingerprint) == snapshot_in(now.fingerprint):
        return f"{what} has the same records, but the pipeline counts their tokens otherwise"
    return (
        f"{what} has other records (length {old.length:,} and fingerprint {old.fingerprint} then, "
        f"{now.length:,} and {now.fingerprint} now)"
    )
