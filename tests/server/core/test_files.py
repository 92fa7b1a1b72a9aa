import pytest

from batchserver.core.files import write_atomically


def test_a_reader_sees_the_old_file_until_the_new_one_is_whole(tmp_path):
    path = tmp_path / "new folder" / "file"
    write_atomically(path, [b"old"])

    def pieces():
        yield bytes(100_000)
        assert path.read_bytes() == b"old"
        yield b"end"

    write_atomically(path, pieces(), durable=True)
    assert path.read_bytes() == bytes(100_000) + b"end"


def test_a_failed_write_leaves_nothing_behind(tmp_path):
    def pieces():
        yield b"half"
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_atomically(tmp_path / "file", pieces())
    assert not list(tmp_path.iterdir())
