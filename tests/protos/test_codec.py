import collections
import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from batchproto import batch_pb2 as pb
from batchproto import rpc
from batchproto.decoding import decode
from batchproto.dtypes import narrow
from batchproto.encoding import encode
from batchproto.errors import Malformed, Unsendable
from batchproto.framing import CHUNK_BYTES, read_chunks, write_chunks
from batchproto.tokens import read_token
from batchproto.tree import MAX_DEPTH
from batchproto.values import AttrDict, Constant, Pixels

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


def chunks_of(batch, **options):
    header = pb.Header()
    return list(write_chunks(b"request", header, encode(batch, header.batch, **options)))


def received(chunks, request=b"request"):
    header, buffers = read_chunks(request, chunks, lambda size: np.empty(size, np.uint8))
    return decode(header.batch, buffers)


def assert_same(got, sent):
    assert type(got) is type(sent)
    if isinstance(sent, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (sent.dtype, sent.shape, sent.tobytes())
    elif isinstance(sent, dict):
        assert list(got) == list(sent)
        assert_same(list(got.values()), list(sent.values()))
    elif isinstance(sent, list | tuple):
        for pair in zip(got, sent, strict=True):
            assert_same(*pair)
    else:
        assert repr(got) == repr(sent)


dtypes = st.sampled_from(["?", "u1", "i2", "u4", "i8", "f2", "f4", "f8", "c8", "U3", "S2"]).map(np.dtype)
leaves = (
    st.none()
    | st.booleans()
    | st.integers(-(1 << 70), 1 << 70)
    | st.floats()
    | st.text(st.characters())
    | st.binary()
    | arrays.arrays(dtypes, arrays.array_shapes(min_dims=0, min_side=0)).map(lambda array: array.T)
)
trees = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.lists(inner, max_size=3).map(tuple)
        | st.dictionaries(st.text(max_size=2) | st.integers(), inner, max_size=3)
        | st.dictionaries(st.text(max_size=2), inner, max_size=3).map(AttrDict)
        | st.builds(Point, inner, inner)
    ),
    max_leaves=8,
)


@given(trees)
def test_any_tree_arrives_as_it_was_sent(tree):
    assert_same(received(chunks_of(tree)), tree)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.bool])
def test_tensors_arrive_writable(dtype):
    for sent in (torch.arange(24).reshape(2, 3, 4).permute(2, 0, 1).to(dtype), torch.tensor(1).to(dtype)):
        got = received(chunks_of(sent))
        assert got.dtype == dtype and torch.equal(got, sent)
        got.zero_()


def test_a_class_is_reused_if_loaded_and_imitated_if_not():
    assert received(chunks_of(Pair(1, "a"))) == Pair(1, "a")
    stranger = dataclasses.make_dataclass("Stranger", ["size"])
    stranger.__module__ = "antigravity_not_installed"
    got = received(chunks_of(stranger(3)))
    assert (type(got).__name__, got.size) == ("Stranger", 3)


def test_chunks_are_bounded_protobuf_messages_whose_boundaries_mean_nothing():
    sent = np.random.default_rng(0).integers(0, 256, 3 * CHUNK_BYTES + 5, np.uint8)
    data = [pb.Chunk.FromString(chunk).data for chunk in chunks_of(sent)]
    assert [len(piece) for piece in data[:-1]] == [CHUNK_BYTES] * 3
    whole = b"".join(data)
    recut = [pb.Chunk(data=whole[i : i + 70_001]).SerializeToString() for i in range(0, len(whole), 70_001)]
    assert_same(received(recut), sent)


def test_every_flipped_byte_and_every_truncation_is_noticed():
    (chunk,) = chunks_of({"a": np.arange(5), "b": "text"})
    data = pb.Chunk.FromString(chunk).data
    for at in range(len(data)):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]):
            with pytest.raises(Malformed):
                received([pb.Chunk(data=damaged).SerializeToString()])
    with pytest.raises(Malformed, match="checksum"):
        received([chunk], request=b"another request")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda array: array.shape.append(2), "does not fill"),
        (lambda array: setattr(array, "dtype", "object"), "unknown element type"),
        (lambda array: setattr(array, "buffer", 7), "no buffer 7"),
        (lambda array: array.ClearField("buffer"), "missing"),
    ],
)
def test_an_inconsistent_array_is_named(change, message):
    value = pb.Value()
    buffers = encode({"mask": np.zeros(3)}, value)
    change(value.dict.values[0].array)
    with pytest.raises(Malformed, match=rf"batch\['mask'\].*{message}"):
        decode(value, buffers)


@pytest.mark.parametrize("value", [{1}, object(), np.array([None]), torch.eye(2).to_sparse(), len])
def test_what_the_wire_cannot_carry_is_refused_by_name(value):
    with pytest.raises(Unsendable, match=r"batch\['meta'\]\[1\] is"):
        chunks_of({"meta": [0, value]})


def test_nesting_is_limited():
    tree = 1
    for _ in range(MAX_DEPTH):
        tree = {"a": tree}
    assert received(chunks_of(tree)) == tree
    with pytest.raises(Unsendable, match="nested"):
        chunks_of([tree])


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_narrowing_rounds_as_torch_does(name):
    bits = np.random.default_rng(0).integers(0, 1 << 32, 100_000, np.uint32)
    ties = np.arange(1 << 16, dtype=np.uint32) << 16 | 0x8000
    values = np.concatenate([bits, ties]).view(np.float32)
    expected = torch.from_numpy(values).to(getattr(torch, name))
    with np.errstate(invalid="ignore"):
        got = torch.from_numpy(narrow(values, name).view(np.int16)).view(expected.dtype)
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_only_listed_encodings_and_constants_are_used():
    data = np.arange(24, dtype=np.uint8).reshape(2, 3, 2, 2)
    table = Constant(np.ones((4, 4), np.float32))
    batch = {"image": Pixels(data, (0.5,), (0.25,)), "table": table}
    plain = received(chunks_of(batch))
    assert torch.equal(plain["image"], (torch.from_numpy(data) / 255 - 0.5) / 0.25)
    assert torch.equal(plain["table"], torch.ones(4, 4))
    buffers = encode(batch, pb.Value(), encodings=[pb.ENCODING_PIXELS, 99], held_constants=[table.digest])
    assert [buffer.nbytes for buffer in buffers] == [24]


def test_the_hand_bound_methods_are_those_of_the_contract():
    service = pb.DESCRIPTOR.services_by_name["BatchService"]
    assert pb.DESCRIPTOR.name == "batchproto/batch.proto"
    assert [f"/{service.full_name}/{m.name}" for m in service.methods] == [rpc.DESCRIBE, rpc.GET_BATCH]


@pytest.mark.parametrize("data", [b"abc", b"abc\r\n\r\n", b"\xef\xbb\xbf abc\n", "abc\r\n".encode("utf-16")])
def test_a_token_file_reads_as_editors_save_it(tmp_path, data):
    (tmp_path / "token").write_bytes(data)
    assert read_token(None, str(tmp_path / "token")) == "abc"


@pytest.mark.parametrize("text", ["", "sesame\nsesame", "sesamé"])
def test_an_unusable_token_is_refused_without_being_shown(tmp_path, text):
    (tmp_path / "token").write_text(text)
    with pytest.raises(ValueError, match="one line") as error:
        read_token(None, str(tmp_path / "token"))
    assert "sesam" not in str(error.value).replace(str(tmp_path), "")


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 3, 410, 400), 1), ((2, 2, 3, 5, 7), 2), ((2, 300, 200, 3), -1), ((0, 3), 1)]
)
@pytest.mark.parametrize(("mean", "std"), [((0.0,), (1.0,)), ((0.5,), (0.5,)), ((0.4, 0.5, 0.6), (0.5,))])
def test_widening_has_the_bits_of_the_plain_formula(shape, axis, mean, std):
    data = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    expected = (np.moveaxis(data, axis, -1) / np.float32(255) - np.float32(mean)) / np.float32(std)
    assert Pixels(data, mean, std, axis).widen().tobytes() == np.moveaxis(expected, -1, axis).tobytes()
