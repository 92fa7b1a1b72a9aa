"""Whatever way a file is written or damaged, our reading gives pyarrow's values or an error."""

import io
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from batchserver.core.errors import BadRecord, ConfigError
from batchserver.core.records import Needs
from batchserver.formats.parquet.thrift import ParquetDamage, ThriftReader
from batchserver.sources.base import IndexEntry
from batchserver.sources.columnar import locators
from batchserver.sources.columnar.source import Arrow, Parquet
from support.columnar import IMAGE, images, write_arrow, write_parquet

FIELDS = ("picture", "blob", "strict", "many.0", "many.2", "note")
SCHEMA = pa.schema(
    [
        ("note", pa.string()),
        ("picture", IMAGE),
        ("blob", pa.large_binary()),
        pa.field("strict", pa.binary(), nullable=False),
        ("many", pa.list_(IMAGE)),
    ]
)


def random_table(seed, row_count, null_share):
    chance = random.Random(seed)
    repeated = [chance.randbytes(50), bytes(6000), b""]

    def or_null(value):
        return None if chance.random() < null_share else value

    def blob():
        if chance.random() < 0.3:
            return chance.choice(repeated)
        return chance.randbytes(chance.choice([3, 700, 20_000]))

    def picture():
        return or_null({"bytes": or_null(blob()), "path": "a.png"})

    rows = [
        {
            "note": or_null("é" * chance.choice([0, 5, 3000])),
            "picture": picture(),
            "blob": or_null(blob()),
            "strict": blob(),
            "many": or_null([picture() for _ in range(chance.randrange(4))]),
        }
        for _ in range(row_count)
    ]
    return pa.Table.from_pylist(rows, SCHEMA)


def expected_fields(table):
    for row in table.to_pylist():
        many = [*(row["many"] or []), None, None, None]
        pictures = {"picture": row["picture"], "many.0": many[0], "many.2": many[2]}
        fields = {name: picture and picture["bytes"] for name, picture in pictures.items()}
        fields |= {"blob": row["blob"], "strict": row["strict"]}
        if row["note"] is not None:
            fields["note"] = row["note"].encode()
        yield {name: data for name, data in fields.items() if data is not None}


def scan_and_read(source, fields, seed=0):
    """The locators and the records. They are read in a random order."""
    needs = Needs(optional=fields)
    [part] = source.parts({})
    entries = [IndexEntry(part, 0, found.name, found.locator) for found in source.scan(part, needs, print)]
    order = random.Random(seed).sample(range(len(entries)), len(entries))
    records = dict(zip(order, source.read([entries[row] for row in order], needs), strict=True))
    return [entry.locator for entry in entries], [records[row] for row in range(len(entries))]


def forms(found, field):
    return {cells[field][0] for _, cells in found if cells[field] is not None}


@settings(max_examples=70)
@given(
    seed=st.integers(0, 1000),
    row_count=st.integers(1, 40),
    null_share=st.sampled_from([0, 0.2, 1]),
    codec=st.sampled_from(["none", "snappy", "zstd", "gzip", "lz4", "brotli"]),
    encoding=st.sampled_from(
        ["PLAIN", "dictionary", "dictionary", "PLAIN", "DELTA_LENGTH_BYTE_ARRAY", "DELTA_BYTE_ARRAY"]
    ),
    options=st.fixed_dictionaries(
        {
            "data_page_version": st.sampled_from(["1.0", "2.0"]),
            "version": st.sampled_from(["1.0", "2.6"]),
            "row_group_size": st.sampled_from([7, 100]),
            "data_page_size": st.sampled_from([100, 30_000, 1 << 20]),
            "dictionary_pagesize_limit": st.sampled_from([30_000, 1 << 20]),
            "write_batch_size": st.sampled_from([1, 5, 1024]),
            "write_page_index": st.booleans(),
            "write_page_checksum": st.booleans(),
            "write_statistics": st.booleans(),
            "use_compliant_nested_type": st.booleans(),
            "store_schema": st.booleans(),
        }
    ),
)
def test_parquet_reads_as_pyarrow_does(
    tmp_path_factory, seed, row_count, null_share, codec, encoding, options
):
    folder = tmp_path_factory.mktemp("parquet")
    if encoding != "dictionary":
        options = {**options, "column_encoding": encoding}
    table = random_table(seed, row_count, null_share)
    path = write_parquet(
        folder / "a.parquet", table, compression=codec, use_dictionary=encoding == "dictionary", **options
    )
    found, records = scan_and_read(Parquet(files=path, spool_dir=str(folder / "spool")), FIELDS, seed)
    assert [record.fields for record in records] == list(expected_fields(pq.read_table(path)))

    has_short_way = codec not in ("lz4", "brotli") and not encoding.startswith("DELTA")
    for field in FIELDS[:-1]:
        if has_short_way:
            assert locators.UNPACKED not in forms(found, field)
        if has_short_way and codec == "none":
            assert forms(found, field) <= {locators.PREFIXED}


@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    null_share=st.sampled_from([0, 0.2, 1]),
    rows_a_batch=st.sampled_from([1, 7, 100]),
    as_stream=st.booleans(),
    compression=st.sampled_from([None, "zstd", "lz4"]),
)
def test_arrow_reads_as_pyarrow_does(
    tmp_path_factory, seed, null_share, rows_a_batch, as_stream, compression
):
    folder = tmp_path_factory.mktemp("arrow")
    table = random_table(seed, 20, null_share)
    path = write_arrow(folder / "a.arrow", table, rows_a_batch, as_stream, compression=compression)
    found, records = scan_and_read(Arrow(files=path, spool_dir=str(folder / "spool")), FIELDS, seed)
    assert [record.fields for record in records] == list(expected_fields(table))
    if compression is None:
        assert forms(found, "strict") == {locators.BYTES}


@pytest.mark.parametrize(("source_class", "write"), [(Parquet, write_parquet), (Arrow, write_arrow)])
def test_lists_of_numbers_are_npy_unless_they_are_ragged(tmp_path, source_class, write):
    latents = np.arange(24, dtype=np.float16).reshape(2, 3, 4)
    table = {
        "latent": pa.array([list(one) for one in latents], pa.list_(pa.list_(pa.float16(), 4))),
        "ids": pa.array([[7, 8], []], pa.list_(pa.uint16())),
        "ragged": [[[1], [2, 3]], [[4, None]]],
    }
    path = write(tmp_path / f"a{source_class.suffix}", table)
    _, records = scan_and_read(source_class(files=path), tuple(table))
    for record, latent, ids in zip(records, latents, ([7, 8], []), strict=True):
        np.testing.assert_array_equal(np.load(io.BytesIO(record.fields["latent"])), latent, strict=True)
        np.testing.assert_array_equal(np.load(io.BytesIO(record.fields["ids"])), np.uint16(ids), strict=True)
    assert [record.fields["ragged"] for record in records] == [b"[[1],[2,3]]", b"[[4,null]]"]


def test_a_page_too_large_to_decompress_for_one_row_is_unpacked(tmp_path):
    contents = [bytes([number]) * (12 << 20) for number in range(3)]
    path = write_parquet(tmp_path / "a.parquet", {"image": images(contents)}, "before 4.1")
    found, records = scan_and_read(Parquet(files=path, spool_dir=str(tmp_path / "spool")), ("image",))
    assert forms(found, "image") == {locators.UNPACKED}
    assert [record.fields["image"] for record in records] == contents


DAMAGED_LAYOUTS = {
    "plain": {},
    "dictionary": {"use_dictionary": True, "data_page_version": "2.0"},
    "snappy": {"compression": "snappy", "use_dictionary": True, "write_page_index": False},
    "checksums": {"compression": "zstd", "write_page_checksum": True},
}


@pytest.mark.parametrize("layout", DAMAGED_LAYOUTS)
def test_damage_gives_an_error_or_what_pyarrow_reads(tmp_path, layout, rounds=70):
    """Without checksums, nobody can see damage within a value. Then pyarrow is the judge."""
    chance = random.Random(layout)
    contents = [chance.choice([None, b"again", chance.randbytes(9), chance.randbytes(9)]) for _ in range(12)]
    whole = [chance.randbytes(9) for _ in contents]
    table = {"picture": images(contents), "whole": whole, "many": [[data] * 2 for data in contents]}
    options = {"row_group_size": 6, "data_page_size": 50, "store_schema": False, **DAMAGED_LAYOUTS[layout]}
    sound = write_parquet(tmp_path / "sound.parquet", table, **options).read_bytes()
    fields = ("picture", "whole", "many.1")
    _, originals = scan_and_read(Parquet(files=tmp_path / "sound.parquet"), fields)

    refusals = 0
    for number in range(rounds):
        data = bytearray(sound)
        at = chance.randrange(len(data))
        data[at] = chance.choice([0, 255, data[at] ^ 1 << chance.randrange(8)])
        path = tmp_path / f"{number}.parquet"
        path.write_bytes(data)
        try:
            _, records = scan_and_read(Parquet(files=path), fields)
        except ConfigError as error:
            assert str(path) in str(error)
            refusals += 1
            continue
        if not pq.read_schema(path).equals(pq.read_schema(tmp_path / "sound.parquet")):
            continue  # A column has another name or type, which is no contradiction.
        assert len(records) == len(originals), at
        for row, (record, original) in enumerate(zip(records, originals, strict=True)):
            if isinstance(record, BadRecord):
                assert f"{path}, row group {row // 6}" in str(record)
                continue
            for field, content in record.fields.items():
                if content != original.fields.get(field):
                    assert layout != "checksums", at
                    assert content == read_by_pyarrow(path, field, row), at
    assert refusals > rounds // 10


def read_by_pyarrow(path, field, row):
    group = pq.ParquetFile(path).read_row_group(
        row // 6, [{"picture": "picture.bytes", "many.1": "many"}.get(field, field)]
    )
    cell = group.column(0)[row % 6].as_py()
    return {"picture": lambda: cell["bytes"], "many.1": lambda: cell[1], "whole": lambda: cell}[field]()


def test_random_bytes_are_a_struct_or_damage():
    chance = random.Random(0)
    nested = bytes([0x1C]) * 5000
    endless_list = bytes([0x19, 0xF5, 0xFF, 0xFF, 0xFF, 0xFF, 0x7F])
    for data in (nested, endless_list):
        with pytest.raises(ParquetDamage):
            ThriftReader(data).struct()
    for _ in range(3000):
        reader = ThriftReader(data := chance.randbytes(chance.randrange(40)))
        try:
            reader.struct()
        except ParquetDamage:
            continue
        assert data[reader.position - 1] == 0


def test_an_arrow_stream_cut_anywhere_is_refused(tmp_path):
    sound = write_arrow(tmp_path / "sound.arrow", {"blob": [b"a", b"b", b"c"]}, rows_a_batch=1).read_bytes()
    path = tmp_path / "cut.arrow"
    for length in range(0, len(sound), 4):
        path.write_bytes(sound[:length])
        with pytest.raises(ConfigError, match=r"cut\.arrow.* cannot be read"):
            scan_and_read(Arrow(files=path), ("blob",))
