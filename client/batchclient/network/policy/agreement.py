"""Which servers belong to this run: those that would give the same batches.

At the start, the servers that answer must agree. That description is then in force for good, and every later
handshake names its snapshots, so that a server whose data has grown since can still serve them. The one
change that a run accepts is a longer `deny` list.
"""

import json
from dataclasses import dataclass
from typing import Any

from batchclient.network.policy.state import Server
from batchproto import batch_pb2 as pb
from batchproto.stream.settings import flattened

# At the start, how long the other servers get to show that they agree with the first.
AGREEMENT_SECONDS = 0.5


@dataclass(frozen=True)
class Dispute:
    message: str
    is_about_data: bool
    """Their settings agree. A rolling restart on new data looks like this, so it is worth a wait."""


class Agreement:
    def __init__(self, request: pb.DescribeRequest, known: pb.Description | None) -> None:
        self.request = request
        """For the next handshake."""
        self.description: pb.Description | None = None
        """The one in force. None during the roll call."""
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
        """End the roll call if it is time and the answers agree. Returns those answers."""
        if not self._answers or self.dispute():
            return {}
        if not all_answered and now < self._deadline:
            return {}
        answers = self._answers
        self._answers = {}
        self._settle(max(answers.values(), key=lambda answer: answer.denied))
        return answers

    def dispute(self) -> Dispute | None:
        """What the roll call's answers differ in."""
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
        """Why a server with this answer gets no work. Empty if it is one of ours."""
        assert self.description is not None
        differences = _differences(self.description, answer)
        if not differences:
            return ""
        if _only_denies_more(answer, self.description):
            return "its `deny` list is shorter than one that this run has had; restart it with the new list"
        return f"it would give other batches than this run has had: {differences}"

    def adopt_longer_deny(self, answer: pb.Description) -> bool:
        """Returns whether the answer is now the description in force."""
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
    return _other_files(ours, theirs)


def _other_files(ours: pb.Description, theirs: pb.Description) -> str:
    for one, other in zip(ours.sources, theirs.sources, strict=False):
        if one.spot_check and other.spot_check and one.spot_check != other.spot_check:
            of_source = f" of source {one.name!r}" if one.name else ""
            return f"the files{of_source} have the same names but differ in size"
    return ""


def _only_denies_more(old: pb.Description, new: pb.Description) -> bool:
    if new.denied <= old.denied or _other_files(old, new):
        return False
    return _identity(old, without="deny") == _identity(new, without="deny")


def _identity(description: pb.Description, without: str) -> dict[str, Any]:
    identity: dict[str, Any] = json.loads(description.identity_json)
    identity.pop(without, None)
    return identity


def _settings(description: pb.Description) -> dict[str, Any]:
    """Its identity apart from the data."""
    identity = _identity(description, without="fingerprint")
    identity.pop("deny", None)
    for source in identity.get("sources", {}).values():
        source.pop("fingerprint", None)
    return identity


def _identity_differences(ours_json: str, theirs_json: str) -> str:
    ours = flattened(json.loads(ours_json))
    theirs = flattened(json.loads(theirs_json))

    def shown(values: dict[str, Any], key: str) -> str:
        return f"{values[key]!r:.80}" if key in values else "the default"

    keys = sorted(key for key in ours | theirs if ours.get(key, ...) != theirs.get(key, ...))
    return "; ".join(f"{key} is {shown(theirs, key)}, not {shown(ours, key)}" for key in keys)
