"""Videos reach a recipe from every source, and what is no usable video is left out by name."""

import io

import pytest
from PIL import Image

from batchserver import LocalLoader
from batchserver.core.errors import ConfigError
from batchserver.core.records import Needs
from batchserver.index import Index
from batchserver.sources.folders.folder import Folder
from batchserver.sources.folders.image_folder import ImageFolder
from batchserver.storage.local import LocalStore
from support.changing import overwrite_unseen
from support.footage import BY_RANGE, WHOLE, clips_config, lay_out, shown
from support.indexing import Asking, BySize, png, write_files
from support.videos import audio_only, numbered_frame, video_bytes

FILES = {
    "a.mp4": video_bytes(8, first_number=100),
    "b.webm": video_bytes(8, container="webm", first_number=200),
    "c.mkv": video_bytes(8, container="matroska", first_number=300),
}
EXPECTED = {stem: list(range(first, first + 4)) for stem, first in zip("abc", (100, 200, 300), strict=True)}
VIDEOS = Needs(("video",), ranged=("video",), videos=("video",), image_size=True)


def still(number):
    file = io.BytesIO()
    Image.fromarray(numbered_frame(number, 64, 48)).save(file, "PNG")
    return file.getvalue()


def served(config, **options):
    """The numbers on each record's frames, by its caption."""
    with LocalLoader(config, **{"batch_size": 1, "shuffle": False, **options}) as loader:
        return {batch["txt"][0]: shown(batch["clips"])[0] for batch in loader}


@pytest.mark.parametrize("layout", BY_RANGE + WHOLE)
def test_every_source_gives_the_frames(layout, tmp_path):
    unusable = {"d.mp4": audio_only(), "e.mp4": b"", "f.mp4": FILES["a.mp4"][:900], "g.mp4": video_bytes(3)}
    source = lay_out(layout, tmp_path / "data", FILES | unusable) | {"max_lost_share": 0.5}
    assert served(clips_config(source, tmp_path / "index")) == EXPECTED


@pytest.mark.parametrize("layout", ["folder", "file_name", "video_path", "datalist", "tar", "parquet"])
def test_images_lie_among_the_videos(layout, tmp_path):
    source = lay_out(layout, tmp_path / "data", FILES | {"d.png": still(7)})
    config = clips_config(source, tmp_path / "index", video=["video", "image"], frames=[1, 4])
    assert served(config) == EXPECTED | {"d": [7]}


def test_what_is_left_out_is_counted_by_name(tmp_path):
    unusable = {
        "audio.mp4": audio_only(),
        "empty.mp4": b"",
        "playlists.mp4": b"#EXTM3U\n#EXTINF:1,\na.mp4\n",
        "truncated.mkv": FILES["c.mkv"][:-100],
        "hours.webm": video_bytes(times=[0, 24 * 3600 * 101], container="webm"),
        "side.mkv": video_bytes(1, 16_400, 2, codec="ffv1", container="matroska"),
    }
    files = FILES | unusable
    source = Folder.parse({"root": str(write_files(tmp_path / "data", files))}, "source")
    snapshot = Index(str(tmp_path / "index")).ensure(source, BySize(VIDEOS))
    assert len(snapshot) == 3 and snapshot.buckets == [(64, 48)]
    reasons = {name: reason for reason, (_, names) in snapshot.left_out.items() for name in names}
    assert sorted(reasons) == sorted(name.partition(".")[0] for name in unusable)
    for name, reason in reasons.items():
        assert name in reason
    assert Index(str(tmp_path / "index")).verify(source, BySize(VIDEOS)) == []


@pytest.mark.parametrize("layout", ["datalist", "video_path"])
def test_a_listed_video_that_is_missing_is_left_out(layout, tmp_path):
    source = lay_out(layout, tmp_path / "data", FILES | {"gone.mp4": b""}) | {"max_lost_share": 0.25}
    (tmp_path / "data/gone.mp4").unlink()
    assert served(clips_config(source, tmp_path / "index")) == EXPECTED


def test_a_control_video_follows_through_fields_and_filters(tmp_path):
    rows = "clip,guide,text,score\na.mp4,b.webm,a,5\nb.webm,c.mkv,b,1\nc.mkv,a.mp4,c,5\n"
    root = write_files(tmp_path / "data", FILES | {"rows.csv": rows})
    source = {"type": "table", "files": str(root / "rows.csv"), "where": "score > 2"}
    source["fields"] = {"video": "clip", "control": "guide"}
    control = {"control": {"video": "control", "follows": "clips", "dtype": "uint8"}}
    config = clips_config(source, tmp_path / "index", entries=control, start="random")
    with LocalLoader(config, batch_size=2, shuffle=False) as loader:
        [batch] = loader
    [a, c] = shown(batch["clips"])
    assert shown(batch["control"]) == [[number + 100 for number in a], [number - 200 for number in c]]


def test_a_mixture_of_videos_and_images(tmp_path):
    videos = lay_out("tar", tmp_path / "videos", FILES)
    images = lay_out("folder", tmp_path / "images", {f"{n}.png": still(n) for n in range(3)})
    sources = {"videos": {"weight": 1, "source": videos}, "images": {"weight": 1, "source": images}}
    config = clips_config(
        {"type": "mixture", "sources": sources}, tmp_path / "index", video=["video", "image"], frames=[1, 4]
    )
    assert served(config, shuffle=True) == EXPECTED | {str(n): [n] for n in range(3)}


def test_a_cached_clip_reads_no_file(tmp_path, monkeypatch):
    source = lay_out("folder", tmp_path / "data", FILES)
    config = clips_config(source, tmp_path / "index", {"cache": {"size": "8MB"}})
    with LocalLoader(config, batch_size=3, shuffle=False) as loader:
        [first] = loader
        monkeypatch.setattr(LocalStore, "read", None)
        [second] = loader
    assert shown(first["clips"]) == shown(second["clips"]) == list(EXPECTED.values())


def test_a_video_that_is_damaged_after_indexing_gets_a_substitute(tmp_path):
    source = lay_out("folder", tmp_path / "data", FILES)
    with LocalLoader(clips_config(source, tmp_path / "index"), batch_size=3, shuffle=False) as loader:
        len(loader)
        overwrite_unseen(tmp_path / "data/a.mp4", bytes(len(FILES["a.mp4"])))
        [batch] = loader
        assert [each.name for each in loader.last_batch.substitutions] == ["a"]
    assert shown(batch["clips"]) == [EXPECTED[stem] for stem in batch["txt"]]


def test_3gp_and_wmv(tmp_path):
    files = {
        "a.3gp": video_bytes(24, container="3gp", first_number=100),
        "b.wmv": video_bytes(24, container="asf", codec="wmv2", first_number=200),
        "c.wmv": video_bytes(24, container="asf", codec="mpeg4", first_number=300),
    }
    files["cut.wmv"] = files["b.wmv"][:-500]
    source = lay_out("folder", tmp_path / "data", files) | {"max_lost_share": 0.25}
    assert served(clips_config(source, tmp_path / "index", start="middle")) == {
        stem: [number + 10 for number in numbers] for stem, numbers in EXPECTED.items()
    }


@pytest.mark.parametrize(
    ("keys", "needs", "message"),
    [
        ({"exclude": "x/a"}, Needs(), r"1 because it is excluded \(x/a\)\. To keep them, take them out of"),
        ({"where": "score > 1"}, Needs(), "it fails `score > 1`.* loosen `where`"),
        ({"where": "scor > 1"}, Needs(), "has no scor.* correct the name"),
        ({}, Needs(("txt",)), "it has no txt field.* name the stored one in `fields`"),
    ],
)
def test_an_empty_source_says_why_and_what_to_change(tmp_path, keys, needs, message):
    root = write_files(tmp_path / "data", {"x/a.png": png(1), "x/a.json": '{"score": 0}'})
    with pytest.raises(ConfigError, match=f"no records left.*{message}"):
        Index(str(tmp_path / "index")).ensure(
            Folder.parse({"root": str(root), **keys}, "source"), Asking(needs)
        )


def test_image_folder_points_to_the_source_for_videos(tmp_path):
    source = ImageFolder.parse({"root": str(write_files(tmp_path / "data", {"run/a.mp4": b""}))}, "source")
    with pytest.raises(ConfigError, match="read videos with `type: folder`"):
        Index(str(tmp_path / "index")).ensure(source, Asking(VIDEOS))
