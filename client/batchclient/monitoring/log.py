"""Logs what the trainer should know about its data: data warnings, bad records and changes of `deny`."""

import logging

from batchclient.batch_info import substitution_of
from batchclient.errors import LoaderError
from batchclient.monitoring.bad_share import BadShareLimit
from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning, DataWarnings
from batchproto.stream.schedule import Layout, Place

logger = logging.getLogger("batchclient")

_MAX_NAMED_BAD_RECORDS = 1000


class DataLog:
    """Logs each message once in a loader's life, however often the loader reconnects."""

    def __init__(self, dataset: str, max_bad_share: float) -> None:
        self._dataset = dataset
        self._bad_share = BadShareLimit(max_bad_share)
        self._description = pb.Description()
        self._notices: set[str] = set()
        self._warnings = DataWarnings()
        self._bad_names: set[str] = set()
        self._denied: int | None = None

    def _warn_once(self, text: str) -> None:
        if text not in self._notices:
            self._notices.add(text)
            logger.warning("%s", text)

    def on_description(self, description: pb.Description) -> None:
        self._description = description
        for notice in description.notices:
            self._warn_once(f"batchserver warns: {notice}")
        if self._denied is None:
            self._denied = description.denied

    def check_layout(self, layout: Layout, place: Place, description: pb.Description) -> None:
        """Warn if the ranks will take unequal numbers of steps, unless the config asks for `pad: false`."""
        if (description.HasField("pad") and not description.pad) or layout.has_equal_steps(place):
            return
        self._warn_once(
            f"dataset {self._dataset!r} cannot give each of the {layout.world_size} ranks a batch in the "
            "last step of the epoch, so a loop that communicates in every step will hang. Pass pad=True and "
            "leave out the padding by loader.last_batch.is_real, or pass pad=False if the ranks do not wait "
            "for each other"
        )

    def check_deny_list(self, description: pb.Description, step: int) -> None:
        """Log the step at which the `deny` list grew, because that changes batches. Raise if it shrank."""
        before = self._denied or 0
        if description.denied < before:
            raise LoaderError(
                f"the `deny` list of dataset {self._dataset!r} has shrunk from {before:,} names to "
                f"{description.denied:,}; restore it, or resume from a checkpoint in a new loader"
            )
        if description.denied > before:
            self._denied = description.denied
            logger.warning(
                "at step %d the `deny` list of dataset %r has grown from %d names to %d",
                step,
                self._dataset,
                before,
                description.denied,
            )

    def on_batch(self, header: pb.Header, step: int, bad_so_far: int, samples_so_far: int) -> None:
        """Log a batch's warnings and bad records, and raise at `max_bad_share`. The totals include it."""
        for warning in map(DataWarning.from_message, header.doubts):
            if self._warnings.add(warning):
                logger.warning("batchserver warns, first in the batch of step %d: %s", step, warning)

        bad = [substitution_of(message) for message in header.substitutions if not message.denied]
        for record in bad:
            if record.name not in self._bad_names and len(self._bad_names) < _MAX_NAMED_BAD_RECORDS:
                self._bad_names.add(record.name)
                logger.warning("record %r is bad, and others take its place: %s", record.name, record.reason)
        self._bad_share.add([record.name for record in bad], len(header.names))
        if bad and self._bad_share.is_exceeded(self._description, bad_so_far, samples_so_far):
            raise LoaderError(
                f"{bad_so_far:,} bad records in {samples_so_far:,} samples pass "
                f"max_bad_share={self._bad_share.limit}; the last is {bad[-1].name!r} ({bad[-1].reason}). "
                "List them with `batchserver check --all`"
            )
