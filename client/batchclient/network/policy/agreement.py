"""Decides which servers belong to this run, namely those that would give the same batches.

At startup, the policy collects the descriptions of the servers that answer. It waits until all dialled
servers have answered, or for `AGREEMENT_SECONDS` after the first. If the answers agree, that description is
"in force" for the rest of the run. If not, there is a `Dispute`, and no batch is requested.

Every later handshake asks for the snapshots of the description in force, so a server whose data has grown can
still serve the run. A server that answers with anything else gets no work. The only exception is a longer
`deny` list, which the run adopts so that a bad record can be excluded without stopping the job.
"""

import json
from dataclasses import dataclass
from typing import Any

from batchclient.network.policy.state import Server
from batchproto import batch_pb2 as pb
from batchproto.stream.settings import flattened

# At startup, how long the other servers have to answer after the first one has.
AGREEMENT_SECONDS = 0.5


@dataclass(frozen=True)
class Dispute:
    """A difference between the servers' answers at startup."""

    message: str
    is_about_data: bool
    """Whether only the data differs. A rolling restart on new data looks like this, so the client waits."""


class Agreement:
    def __init__(self, request: pb.DescribeRequest, known: pb.Description | None) -> None:
        self.request = request
        """The request for the next handshake. Once the servers agree, it names their snapshots."""
        self.description: pb.Description | None = None
        """The description in force. It is None until the servers agree."""
        self._answers: dict[Server, pb.Description] = {}
        self._deadline = 0.0
        if known is not None:
            self._settle(known)

    def add_answer(self, now: float, server: Server, answer: pb.Description) -> None:
        if not self._answers:
            self._deadline = now + AGREEMENT_SECONDS
        self._answers[server] = answer

    def forget(self, server: Server) -> None:
        self._answers.pop(server, None)

    def try_to_settle(self, now: float, all_answered: bool) -> dict[Server, pb.Description]:
        """Put a description in force if the wait is over and the answers agree.

        The answer with the longest `deny` list wins. Returns all answers, or an empty dict if nothing was
        settled.
        """
        if not self._answers or self.dispute():
            return {}
        if not all_answered and now < self._deadline:
            return {}
        answers = self._answers
        self._answers = {}
        self._settle(max(answers.values(), key=lambda answer: answer.denied))
        return answers

    def dispute(self) -> Dispute | None:
        """Return the first difference between the startup answers, ignoring shorter `deny` lists."""
        if not self._answers:
            return None
        first, ours = max(self._answers.items(), key=lambda entry: entry[1].denied)
        for server, theirs in self._answers.items():
            differences = _differences(ours, theirs)
            if differences and not _only_denies_more(theirs, ours):
                is_data = _settings(ours) == _settings(theirs)
                fix = _DATA_FIX if is_data else "Give all servers the same config and data"
                message = f"{server.label} and {first.label} would give different batches: {differences}"
                return Dispute(f"{message}. {fix}", is_data)
        return None

    def objection(self, answer: pb.Description) -> str:
        """Return why a server with this answer must get no work, or "" if it belongs to the run."""
        assert self.description is not None
        differences = _differences(self.description, answer)
        if not differences:
            return ""
        if _only_denies_more(answer, self.description):
            return "its `deny` list is shorter than one that this run has had; restart it with the new list"
        return f"it would give other batches than this run has had: {differences}"

    def adopt_longer_deny(self, answer: pb.Description) -> bool:
        """Adopt the answer if its only difference is a longer `deny` list. Return whether it was adopted."""
        assert self.description is not None
        if not _only_denies_more(self.description, answer):
            return False
        self.description = answer
        return True

    def _settle(self, description: pb.Description) -> None:
        self.description = description
        pinned = pb.DescribeRequest()
        pinned.CopyFrom(self.request)
        pinned.snapshots.update({source.name: source.fingerprint for source in description.sources})
        self.request = pinned


_DATA_FIX = (
    "Give all servers the same files and restart them, or pin one snapshot with `snapshot` in their config"
)


def _differences(ours: pb.Description, theirs: pb.Description) -> str:
    if ours.signature != theirs.signature:
        return _identity_differences(ours.identity_json, theirs.identity_json) or "their signatures differ"
    return _file_differences(ours, theirs)


def _file_differences(ours: pb.Description, theirs: pb.Description) -> str:
    for one, other in zip(ours.sources, theirs.sources, strict=False):
        if one.spot_check and other.spot_check and one.spot_check != other.spot_check:
            of_source = f" of source {one.name!r}" if one.name else ""
            return f"the files{of_source} have the same names but differ in size"
    return ""


def _only_denies_more(old: pb.Description, new: pb.Description) -> bool:
    if new.denied <= old.denied or _file_differences(old, new):
        return False
    return _identity_without_deny(old) == _identity_without_deny(new)


def _identity_without_deny(description: pb.Description) -> dict[str, Any]:
    identity: dict[str, Any] = json.loads(description.identity_json)
    identity.pop("deny", None)
    return identity


def _settings(description: pb.Description) -> dict[str, Any]:
    """Return the part of the identity that does not depend on the data or the `deny` list."""
    identity = _identity_without_deny(description)
    identity.pop("fingerprint", None)
    for source in identity.get("sources", {}).values():
        source.pop("fingerprint", None)
    return identity


def _identity_differences(ours_json: str, theirs_json: str) -> str:
    """List the dotted keys in which two identities differ, with both values."""
    ours = flattened(json.loads(ours_json))
    theirs = flattened(json.loads(theirs_json))

    def shown(values: dict[str, Any], key: str) -> str:
        return f"{values[key]!r:.80}" if key in values else "the default"

    keys = sorted(key for key in ours | theirs if ours.get(key, ...) != theirs.get(key, ...))
    return "; ".join(f"{key} is {shown(theirs, key)}, not {shown(ours, key)}" for key in keys)
