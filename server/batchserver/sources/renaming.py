"""The `fields` key: the pipeline's names for what a source stores.

A source never sees the pipeline's names. It is asked for the stored ones, and what it gives is renamed here.
A name in `fields` stands for its stored field alone: a record that lacks that one lacks the field, even if it
stores another under the pipeline's name.
"""

from collections.abc import Collection, Mapping

from batchserver.core.records import IMAGE_FIELDS, Needs, Record, alternatives, json_metadata


class Renaming:
    def __init__(self, fields: Mapping[str, str], needs: Needs) -> None:
        self._fields = fields
        self._needs = needs
        self._hidden = _rivals_of_image(fields, needs)
        self.json_field = fields.get("json") if needs.json else None
        """The stored field to parse in place of `json`. Sources parse only the one of that name."""
        self.stored_needs = self._stored_needs() if fields else needs

    def _stored_needs(self) -> Needs:
        needs = self._needs
        optional = self._stored_names(needs.optional)
        if self.json_field:
            optional += (self.json_field,)
        return Needs(
            fields=tuple(self._stored_names(alternatives(need)) for need in needs.fields),
            optional=optional,
            image_size=needs.image_size,
            json=needs.json and not self.json_field,
            sized=self._stored_names(needs.sized_fields()),
            ranged=self._stored_names(needs.ranged),
        )

    def _stored_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self._fields.get(name, name) for name in names if name not in self._hidden)

    def offered(self, stored: Collection[str]) -> dict[str, str]:
        """For a record with these stored fields, the one behind each of the pipeline's names."""
        offered = {name: name for name in stored if name not in self._fields and name not in self._hidden}
        return offered | {name: field for name, field in self._fields.items() if field in stored}

    def record(self, stored: Record) -> Record:
        contents = stored.fields | stored.ranged
        offered = self.offered(contents)
        fields = {name: contents[offered[name]] for name in self._needs.wanted(offered)}
        metadata = stored.metadata
        if self.json_field:
            metadata = self.with_json(metadata, stored.fields.get(self.json_field))
        return Record.of(stored.name, fields, metadata)

    @staticmethod
    def with_json(metadata: Mapping[str, object], data: bytes | None) -> dict[str, object]:
        """`metadata`, with `data` in place of whatever JSON the source found."""
        others = {key: value for key, value in metadata.items() if key != "json"}
        return others | json_metadata(data or b"")


def _rivals_of_image(fields: Mapping[str, str], needs: Needs) -> set[str]:
    """Pipelines take any of `IMAGE_FIELDS` for their image. Once `fields` names it, no other stands in."""
    if "image" not in fields:
        return set()
    rivals = set(IMAGE_FIELDS) - set(fields)
    for need in (*needs.fields, *needs.optional):
        if "image" not in alternatives(need):
            rivals -= set(alternatives(need))
    return rivals
