"""Applies the `fields` key, which maps a pipeline's field names to the names that a source stores.

A source never sees the pipeline's names. `Renaming.stored_needs` asks it for the stored names, and
`Renaming.record` renames the fields that it returns. A name in `fields` refers only to its stored field: a
record without that field lacks the name, even if it also stores a field under the pipeline's name.
"""

from collections.abc import Collection, Mapping

from batchserver.core.records import IMAGE_FIELDS, Needs, Record, alternatives, json_metadata

_LISTS_OF_NAMES = ("contents", "ranged", "videos", "animations", "texts")


class Renaming:
    def __init__(self, fields: Mapping[str, str], needs: Needs) -> None:
        self._fields = fields
        self._needs = needs
        self._hidden = _hidden_image_fields(fields, needs)
        self.json_field = fields.get("json") if needs.json else None
        """The stored field to parse in place of `json`. Sources parse only a field called `json`."""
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
            **{key: self._stored_names(getattr(needs, key)) for key in _LISTS_OF_NAMES},
        )

    def _stored_names(self, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(self._fields.get(name, name) for name in names if name not in self._hidden)

    def offered(self, stored: Collection[str]) -> dict[str, str]:
        """Map each of the pipeline's names to its stored field, for a record that has `stored`."""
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
        """Return `metadata` with the parsed `data` in place of the JSON that the source found."""
        others = {key: value for key, value in metadata.items() if key != "json"}
        return others | json_metadata(data or b"")


def _hidden_image_fields(fields: Mapping[str, str], needs: Needs) -> set[str]:
    """Return the `IMAGE_FIELDS` that must not replace the image because `fields` names another field."""
    if "image" not in fields:
        return set()
    hidden = set(IMAGE_FIELDS) - set(fields)
    for need in (*needs.fields, *needs.optional):
        if "image" not in alternatives(need):
            hidden -= set(alternatives(need))
    return hidden
