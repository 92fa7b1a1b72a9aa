"""The fix that a refusal prints suits the layout that caused it."""

import re

import pytest
import yaml

from batchserver import LocalLoader
from batchserver.core.errors import ConfigError
from support.indexing import png, write_files


def count_records(tmp_path, source, **entries):
    config = tmp_path / "config.yaml"
    pipeline = {
        "type": "recipe",
        "batch": {"images": {"image": "image", "steps": [{"resize": [4, 4]}]}, **entries},
    }
    datasets = {"train": {"source": source, "pipeline": pipeline}}
    config.write_text(
        yaml.safe_dump({"server": {"index_dir": str(tmp_path / "index")}, "datasets": datasets})
    )
    with LocalLoader(config, batch_size=1, workers=0) as loader:
        return len(loader)


def test_the_printed_source_pairs_folders_that_hold_splits(tmp_path):
    stems = ("training/a", "training/b", "validation/c")
    files = {f"{folder}/{stem}.png": png(8) for folder in ("images", "annotations") for stem in stems}
    with pytest.raises(ConfigError) as refusal:
        count_records(tmp_path, {"type": "folder", "root": str(write_files(tmp_path / "data", files))})
    source = yaml.safe_load(re.search(r"Write source: (\{.*\})\. If", str(refusal.value))[1])
    assert count_records(tmp_path, source, masks={"image": "annotations", "follows": "images"}) == 2


@pytest.mark.parametrize(
    ("keys", "names", "fix"),
    [
        ({"type": "folder", "repeats": "kohya"}, ["img/3_cat/a.png"], "set `root` to the folder that holds"),
        ({"type": "image_folder"}, ["cat/a.png", "cat/b.mp4"], "read videos with `type: folder`"),
    ],
)
def test_unread_files_get_their_own_fix(tmp_path, keys, names, fix):
    root = write_files(tmp_path / "data", dict.fromkeys(names, png(8)))
    with pytest.raises(ConfigError, match=fix):
        count_records(tmp_path, {"root": str(root), **keys})


def test_a_table_that_finds_none_of_its_files_names_root(tmp_path):
    root = write_files(tmp_path / "data", {"train.csv": "file_name\na.png\n", "images/a.png": png(8)})
    with pytest.raises(ConfigError, match="set the source's `root`"):
        count_records(tmp_path, {"type": "table", "files": str(root / "train.csv")})
