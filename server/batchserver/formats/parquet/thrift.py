"""Decodes Thrift's compact protocol, in which Parquet writes its footer and its page headers.

There is no generated code. A struct is decoded to a dict by field number, and callers use the numbers that
Parquet's `parquet.thrift` defines.
"""

from typing import Any, TypeVar

T = TypeVar("T")

_MAX_DEPTH = 16
_STOP, _TRUE, _FALSE, _BYTE, _I16, _I32, _I64, _DOUBLE, _BINARY, _LIST, _SET, _MAP, _STRUCT = range(13)
_COUNT_FOLLOWS = 15


class ParquetDamage(Exception):
    """The bytes are not valid Parquet. The message is a phrase, to which the caller adds the file's name."""


class EndedEarly(ParquetDamage):
    """The data ended in the middle of a value. Trying again with more bytes may succeed."""


class Struct(dict[int, Any]):
    """A struct's fields, by their numbers in `parquet.thrift`."""

    def field(self, number: int, kind: type[T], default: T | None = None) -> T:
        """Return a field that must have the type `kind`. Without a `default`, it must be present."""
        value = self.get(number, default)
        if type(value) is not kind:
            raise ParquetDamage("a header lacks a field")
        return value

    def size(self, number: int, default: int | None = None) -> int:
        """Return a field that must be a non-negative integer, such as a count, a length or an offset."""
        value = self.field(number, int, default)
        if value < 0:
            raise ParquetDamage("a header has a negative size")
        return value

    def structs(self, number: int) -> list["Struct"]:
        items = self.field(number, list)
        if not all(type(item) is Struct for item in items):
            raise ParquetDamage("a header has a list of the wrong type")
        return items


class ThriftReader:
    """Reads values from bytes in sequence.

    Every value consumes at least one byte, so a false count in a damaged file cannot cause a long loop.
    """

    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        self.position = 0

    def byte(self) -> int:
        if self.position >= len(self._data):
            raise EndedEarly("a page or its header ends early")
        self.position += 1
        return self._data[self.position - 1]

    def take(self, length: int) -> bytes | memoryview:
        if self.position + length > len(self._data):
            raise EndedEarly("a page or its header ends early")
        self.position += length
        return self._data[self.position - length : self.position]

    def rest(self) -> bytes | memoryview:
        return self.take(len(self._data) - self.position)

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ParquetDamage("a number is too long")

    def struct(self, depth: int = 0) -> Struct:
        fields = Struct()
        number = 0
        while (byte := self.byte()) != _STOP:
            # The high four bits are added to the previous field's number. If they are 0, a number follows.
            delta, kind = divmod(byte, 16)
            number = number + delta if delta else self._signed()
            fields[number] = kind == _TRUE if kind in (_TRUE, _FALSE) else self._value(kind, depth + 1)
        return fields

    def _signed(self) -> int:
        zigzag = self.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def _value(self, kind: int, depth: int) -> Any:
        if kind in (_I16, _I32, _I64):
            return self._signed()
        if kind == _BINARY:
            return self.take(self.varint())
        if depth > _MAX_DEPTH:
            raise ParquetDamage("a header is nested too deeply")
        if kind == _STRUCT:
            return self.struct(depth)
        if kind in (_LIST, _SET):
            count, item_kind = divmod(self.byte(), 16)
            if count == _COUNT_FOLLOWS:
                count = self.varint()
            return [self._value(item_kind, depth + 1) for _ in range(count)]
        if kind in (_TRUE, _FALSE, _BYTE):  # In a list, a boolean has a byte of its own.
            return self.byte()
        if kind == _DOUBLE:
            return self.take(8)
        raise ParquetDamage("a header has a field of an unknown type")
