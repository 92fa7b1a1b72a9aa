"""A tree in a zip, which is read in place."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import BinaryIO

from batchserver.core.digests import digest_of
from batchserver.core.errors import BadRecord, BuildFailed, ConfigError, SourceChanged
from batchserver.core.files import open_ranges
from batchserver.core.ranged import RangedBytes
from batchserver.core.records import ScanReporter
from batchserver.formats.archives import zip as zips
from batchserver.sources.files.joined_reads import JoinedRead, JoinPolicy, fetch, plan_reads
from batchserver.sources.files.ranges import HEAD_BYTES, WHOLE_UP_TO_BYTES, left_in_storage
from batchserver.sources.files.reader import FileRef
from batchserver.sources.folders.trees.base import EVERY_BRANCH, BranchSurvey, Tree
from batchserver.sources.webdataset.fields import MAX_GUNZIPPED_BYTES
from batchserver.sources.webdataset.reading import MAX_GUNZIPPED_BYTES_A_BATCH, ORDINARY_RATIO
from batchserver.storage.base import Span
from batchserver.storage.changes import changed_file
from batchserver.storage.named_files import open_folder_of, require_file

_HEADER_READ_BYTES = 32 << 10
_JOIN_POLICY = JoinPolicy(waste_share=0.1)


class ZipTree(Tree):
    """A `FileRef` of this tree is a `ZipMember`.

    A read checks the member's header and CRC, but not the size of the zip, so members may be appended to a
    zip that is being served.
    """

    def __init__(
        self, archive: str, folder: str, key: str, options: Mapping[str, str], encoding: str | None
    ) -> None:
        store, self._name = open_folder_of(archive, options)
        super().__init__(store)
        self._url = self.store.url(self._name)
        self._prefix = f"{folder}/" if folder else ""
        self._key = key
        self._encoding = encoding

    def adopt_likely_encoding(self) -> tuple[str, str] | None:
        """Guess the names' code page and use it. Return it with an example, or None if none is needed."""
        with self.store.open(self._name) as file:
            guess = zips.guess_encoding(file, self._url)
        self._encoding = guess[0] if guess else None
        return guess

    def survey(self, known: Mapping[str, BranchSurvey]) -> dict[str, BranchSurvey]:
        info = require_file(self.store, self._name, self._key)
        return {EVERY_BRANCH: BranchSurvey(True, 1, {}, digest_of([info.size, info.stamp]))}

    def _listed(self, branch: str, report: ScanReporter) -> Iterable[tuple[str, FileRef]]:
        with self.store.open(self._name) as file:
            members, links = zips.directory(file, self._url, self._encoding)
        for link in links:
            if link.startswith(self._prefix):
                report("it is a link in a zip", link.removeprefix(self._prefix))
        latest: dict[str, zips.ZipMember] = {}
        for member in members:
            if member.name.startswith(self._prefix):
                name = member.name.removeprefix(self._prefix)
                if name in latest:
                    report("a later member of the zip has its name", name)
                latest[name] = member
        if not latest:
            raise ConfigError(f"{self._url}/{self._prefix} holds no files; correct `{self._key}`")
        for name, member in latest.items():
            if member.compression and member.size > MAX_GUNZIPPED_BYTES:
                report(f"it inflates to over {MAX_GUNZIPPED_BYTES >> 20} MiB; store it uncompressed", name)
            else:
                yield name, member

    def contains(self, file: FileRef) -> bool:
        return str(file[0]).startswith(self._prefix)

    def name_in_store(self, file: FileRef) -> str:
        return self._name

    def open(self, file: FileRef) -> BinaryIO:
        """Open a member to read its header. A damaged member appears empty."""
        member = zips.ZipMember(*file)
        if member.compression or member.size <= _HEADER_READ_BYTES:
            [data] = self.read([member])
            return io.BytesIO(data if isinstance(data, bytes) else b"")
        [head] = self.store.read([Span(self._name, member.start, zips.LOCAL_HEADER_BYTES)])
        try:
            start = member.start + zips.header_length(head)
        except zips.NotTheMember:
            return io.BytesIO()
        size = min(member.size, max(0, member.end - start))

        def read_range(first: int, end: int) -> bytes:
            return self.store.read([Span(self._name, start + first, end - first)])[0]

        return open_ranges(size, read_range, _HEADER_READ_BYTES)

    def read(self, files: Sequence[FileRef]) -> Sequence[bytes | BadRecord]:
        members = [zips.ZipMember(*file) for file in files]
        self._limit_inflation(members)
        contents = {}

        def deliver(read: JoinedRead[zips.ZipMember], data: bytes) -> None:
            for member in read.ranges:
                stored = memoryview(data)[member.start - read.start : member.end - read.start]
                contents[member] = self._content(member, stored)

        fetch(plan_reads(self.store, self._name, None, set(members), _JOIN_POLICY), deliver)
        return [contents[member] for member in members]

    def read_ranged(self, files: Sequence[FileRef]) -> Sequence[RangedBytes | bytes | BadRecord]:
        """Only large uncompressed members are left in storage. Their CRC cannot be checked."""
        members = [zips.ZipMember(*file) for file in files]
        large = [
            each
            for each in members
            if each.packed_size == each.size > WHOLE_UP_TO_BYTES and not each.compression
        ]
        others = [member for member in members if member not in large]
        contents: dict[zips.ZipMember, RangedBytes | bytes | BadRecord] = {}
        contents.update(zip(others, self.read(others), strict=True))
        heads = self.store.read([Span(self._name, member.start, HEAD_BYTES) for member in large])
        for member, head in zip(large, heads, strict=True):
            try:
                offset = zips.data_offset(member, head)
            except zips.NotTheMember:
                raise self._changed(member) from None
            span = Span(self._name, member.start + offset, member.size)
            contents[member] = left_in_storage(self.store, span, head[offset:])
        return [contents[member] for member in members]

    def _changed(self, member: zips.ZipMember) -> SourceChanged:
        return changed_file(self._url, f"has changed: {member.name} is not as it was indexed")

    def _limit_inflation(self, members: Sequence[zips.ZipMember]) -> None:
        """Guard against zip bombs. Only the bytes beyond an ordinary compression ratio count."""
        excess = sum(max(0, member.size - ORDINARY_RATIO * member.packed_size) for member in members)
        if excess > MAX_GUNZIPPED_BYTES_A_BATCH:
            raise BuildFailed(
                f"the members of {self._url} in one batch, such as {members[0].name}, inflate to over the "
                f"limit of {MAX_GUNZIPPED_BYTES_A_BATCH >> 30} GiB; use smaller batches, or a stored zip"
            )

    def _content(self, member: zips.ZipMember, stored: memoryview) -> bytes | BadRecord:
        try:
            return zips.content(member, stored)
        except zips.NotTheMember:
            raise self._changed(member) from None
        except BadRecord as bad:
            return BadRecord(str(bad))  # The original's traceback would keep the bytes in memory.
