import json

import pytest

from batchserver.core.errors import ConfigError
from batchserver.core.text import decode_text, file_encoding, load_json, text_lines

WIDE = ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.mark.parametrize(
    ("encoding", "mark"), [("utf-8", ""), *((name, "\ufeff") for name in ["utf-8", *WIDE])]
)
@pytest.mark.parametrize("text", ["", "a", "a café, 猫 and 一 cat\r\n", "a smiling 😀 cat on a mat\n"])
def test_utf8_and_files_with_a_byte_order_mark_are_read(encoding, mark, text):
    assert decode_text((mark + text).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["utf-8", *WIDE])
def test_the_encoding_that_an_index_stores_names_its_byte_order(encoding):
    mark = "\ufeff".encode(encoding)
    assert file_encoding(mark + "猫".encode(encoding), "f") == (encoding, len(mark))


@pytest.mark.parametrize("encoding", WIDE)
@pytest.mark.parametrize("text", ["a", "a cat", "a café", "кошка и собака"])
def test_utf16_and_utf32_need_a_byte_order_mark(encoding, text):
    with pytest.raises(ValueError, match=r"byte order mark.*save the file as UTF-8"):
        decode_text(text.encode(encoding))
    with pytest.raises(ConfigError, match=r"^a\.csv: .*UTF-16 without a byte order mark"):
        file_encoding(f"a,{text}".encode(encoding), "a.csv")


def test_a_code_page_is_not_guessed():
    with pytest.raises(ValueError, match=r"line 2 .*0xe9.*save the file as UTF-8"):
        decode_text("one\ncafé au lait".encode("cp1252"))


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["一只猫坐在垫子上", "一 cat on a mat", "Ābols"])
def test_utf16_that_begins_like_the_other_byte_order_is_refused(encoding, text):
    with pytest.raises(ValueError, match="save the file as UTF-8"):
        decode_text(text.encode(encoding))


def test_lines_keep_their_numbers_whatever_ends_them():
    assert text_lines("a\r\n\rb\u2028c\n\ufeffd".encode(), "f") == ["a", "", "b\u2028c", "d"]
    with pytest.raises(ConfigError, match=r"^list\.txt: line 1"):
        text_lines(b"\xe9!", "list.txt")


@pytest.mark.parametrize(
    "text",
    [
        *("[NaN, -Infinity, 1e400, -0, -0.0, 1E2, 5e-324, 0.1000000000000000055511]", "9" * 40, "9" * 5000),
        *('{"a": 1, "b": 2, "a": 3}', '"\\udcff"', '"\udcff"', '"\\ud83d\\ude00"', "[" * 300 + "]" * 300),
        *("", "[1,]", "01", "1.", "+1", "nan", '"\t"', "1 2", "\x0c1", "\ufeff1", '["\udcff"', "[1"),
    ],
    ids=lambda text: ascii(text[:12]),
)
def test_json_is_read_and_refused_as_by_the_standard_library(text):
    def outcome(parse):
        try:
            return repr(parse(text))
        except ValueError as error:
            return str(error)

    assert outcome(load_json) == outcome(json.loads)
