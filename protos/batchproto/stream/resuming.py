"""Fits a saved cursor to the dataset that the servers have now.

A cursor fits if the order and the records are unchanged. A mixture may also gain or lose sources, or change
their weights. Its stream then starts again at the cursor, and each source continues after the samples that it
has already given. Until such a change, a mixture keeps its version of the turns (see mixing.py), even if the
config gives new runs another.
"""

from dataclasses import replace

from batchproto.stream.mixing import counts, shuffled_counts
from batchproto.stream.schedule import Place, ceil_divide
from batchproto.stream.streams import (
    WEIGHTS_MARK,
    MixedSource,
    Stream,
    order_of_sources,
    replicas_in,
    snapshot_in,
)


def mismatches(old: Stream, now: Stream) -> list[str]:
    """Return the reasons why an epoch of `old` cannot be continued in `now`. The list is empty if it can."""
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
    """Return the stream and the place to continue from.

    With any `mismatches`, the epoch counts as finished.
    """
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
        # The same stream continues, so the counts from its start still apply.
        sources = {source.name: source for source in old.mixture}
        now = replace(now, order=old.order)
    else:
        place = replace(place, origin=-place.position, drawn=0)
    return replace(now, mixture=_continued(sources, old.order, now)), place


def _sources_so_far(old: Stream, place: Place, now: Stream) -> dict[str, MixedSource]:
    """Return the sources of `old` by name, with `taken` counting all positions up to `place`."""
    if not old.mixture:
        # A single source may have become part of a mixture. It had no name, so its fingerprint identifies it.
        taken = place.epoch * old.length + min(place.position, old.length)
        for source in now.mixture:
            if source.fingerprint == old.fingerprint:
                within = taken % source.length
                taken += ceil_divide(within, old.repeats) - within
                return {source.name: replace(source, order_key="", taken=taken)}
        return {}
    weights = tuple(old.weights.values())
    total = ceil_divide(place.drawn // old.unit, old.repeats)
    taken_turns = shuffled_counts(weights, old.seed, total) if old.shuffles_turns else counts(weights, total)
    turns = dict(zip(old.weights, taken_turns, strict=True))
    return {
        source.name: replace(source, taken=source.taken + turns.get(source.name, 0) * old.unit)
        for source in old.mixture
    }


def _continued(saved: dict[str, MixedSource], saved_order: str, now: Stream) -> tuple[MixedSource, ...]:
    """Return the sources of `now`, each set to continue where it stopped."""
    # A source that was removed from the config is kept with weight 0, so that it can continue if it returns.
    sources = {name: replace(source, weight=0) for name, source in saved.items()}
    sources |= {source.name: source for source in now.mixture}
    has_same_order = order_of_sources(now.order) == order_of_sources(saved_order)
    for name, before in saved.items():
        source = sources[name]
        taken = before.taken
        if source.fingerprint != before.fingerprint or not has_same_order:
            # The source has a new permutation, in which its current pass cannot continue. So it starts its
            # next pass.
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
        then, today = replicas_in(old.fingerprint), replicas_in(now.fingerprint)
        if then != today:
            return f"the sampler had num_replicas={then} and now has {today}"
        if old.fingerprint.partition(WEIGHTS_MARK)[2] != now.fingerprint.partition(WEIGHTS_MARK)[2]:
            return f"{what} has the same records, but they have other weights in the order"
        return f"{what} has the same records, but the pipeline counts their tokens differently"
    return (
        f"{what} has other records (length {old.length:,} and fingerprint {old.fingerprint} then, "
        f"{now.length:,} and {now.fingerprint} now)"
    )
