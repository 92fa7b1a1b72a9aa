"""Computes the address of a step's batch, for loaders, commands and the status page alike."""

from dataclasses import replace

from batchproto import batch_pb2 as pb
from batchproto.stream.schedule import Layout, Place, Tail
from batchproto.stream.streams import Stream, described_stream


def described_layout(
    description: pb.Description,
    world_size: int,
    *,
    drop_last: bool | None = None,
    pad: bool | None = None,
    global_batch_size: int | None = None,
) -> Layout:
    """Return the layout of a loader with these options. An option that is None has the dataset's default."""
    if pad is None:
        pad = description.pad and not drop_last
    if drop_last is None:
        drop_last = description.drop_last

    batch_size = description.order.batch_size
    # A bucketed batch cannot be split. Neither can a pack, whose batch size is 1.
    can_split = world_size > 1 and batch_size > 1 and description.unit == 1
    tail: Tail = "split" if can_split else "keep"
    if pad:
        tail = "pad"
    elif drop_last or global_batch_size:
        tail = "drop"
    stride = world_size * batch_size
    return Layout(description.length, world_size, batch_size, tail, global_batch_size or stride)


def address_of(stream: Stream, layout: Layout, place: Place, rank: int, order: pb.OrderChoice) -> pb.Address:
    """Return the address of a rank's batch in the step that starts at `place`."""
    offset, size = layout.run(place, rank)
    address = pb.Address(seed=stream.seed, epoch=place.epoch, offset=offset, size=size, order=order)
    if stream.mixture:
        address.blend.offset = place.drawn + offset - place.position
        address.blend.shuffles_turns = stream.shuffles_turns
        for source in stream.mixture:
            if source.weight:
                address.blend.shares.add(
                    source=source.name, weight=source.weight, taken=source.taken, order_key=source.order_key
                )
    return address


def steps_in_epoch(description: pb.Description, rank: int = 0) -> int:
    """Return how many steps of an epoch `step_address` can address for this rank."""
    return _viewing_layout(description).batches_left(Place(), rank)


def step_address(
    description: pb.Description, step: int, *, seed: int = 0, epoch: int = 0, rank: int = 0
) -> pb.Address:
    """Return the address that a new loader with default options requests at this step of an epoch.

    The batch size and the number of ranks come from the description.
    """
    layout = _viewing_layout(description)
    place = layout.after(layout.start_of(Place(), epoch), step)
    stream = described_stream(description, seed % (1 << 64))
    return address_of(stream, layout, place, rank, description.order)


def _viewing_layout(description: pb.Description) -> Layout:
    layout = described_layout(description, description.order.world_size)
    # A dataset that is smaller than one step gives a trainer no batch, but it can still be previewed.
    return layout if layout.steps_per_epoch else replace(layout, tail="keep")
