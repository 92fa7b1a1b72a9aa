"""DataWarnings reach descriptions and headers. Secrets do not."""

import hashlib
import json

import pytest

from batchclient import LoaderError
from batchproto import batch_pb2 as pb
from batchproto.data_warnings import DataWarning
from batchserver import LocalLoader
from batchserver.config.files import load_config
from batchserver.core.errors import ConfigError
from batchserver.datasets import open_dataset

REQUEST = pb.DescribeRequest(batch_size=6, world_size=1)


def dataset_of(pipeline, **keys):
    config = load_config({"datasets": {"train": {"pipeline": pipeline, **keys}}})
    return open_dataset(config.dataset("train"), [])


def first_header(dataset):
    return dataset.build(dataset.fetch(pb.Address(size=6))).header


@pytest.mark.parametrize(("cache", "hits"), [(None, 0), ({"size": "1MB"}, 6)])
def test_warnings_are_the_same_with_the_cache_cold_warm_or_off(cache, hits):
    dataset = dataset_of({"type": "support.odd_pipelines:WarningAboutData"}, cache=cache)
    assert dataset.describe(REQUEST).notices == ["odd settings: 1, such as 'a key'; change them"]
    for _ in range(2):
        header = first_header(dataset)
        assert set(map(DataWarning.from_message, header.doubts)) == {
            DataWarning("odd items", "drop them", 3, ("1", "3", "5")),
            DataWarning("batches", "do nothing"),
        }
    assert header.cache_hits == hits


def test_a_cache_that_would_save_nothing_counts_no_hits():
    pipeline = {"type": "torch_dataset", "factory": "torch:ones", "kwargs": {"size": [6]}}
    dataset = dataset_of(pipeline, cache={"size": "1MB"})
    assert [first_header(dataset).cache_hits for _ in range(2)] == [0, 0]
    assert "remove `cache`" in dataset.describe(REQUEST).notices[0]


def test_a_mistyped_secret_is_not_repeated():
    with pytest.raises(ConfigError, match="must be a mapping") as error:
        dataset_of({"type": "support.odd_pipelines:WithSecrets", "client": "https://me:hunter2@example.org"})
    assert "example.org" in str(error.value) and "hunter" not in str(error.value)


def test_secrets_stay_out_of_descriptions_and_signatures_stay_the_first_releases():
    keys = {
        "hf_token": "hunter1",
        "pad_token": "<pad>",
        "model": "https://me:hunter2@example.org/a?X-Amz-Signature=hunter3&b=1",
        "client": {"headers": [{"Authorization": "hunter4"}], "aws_secret_access_key": "hunter5", "size": 3},
    }
    kind = "support.odd_pipelines:WithSecrets"
    description = dataset_of({"type": kind, **keys}).describe(REQUEST)
    assert b"hunter" not in description.SerializeToString()
    settings = json.loads(description.settings_json)
    assert (settings["hf_token"], settings["pad_token"], settings["client"]["size"]) == (
        "(hidden)",
        "<pad>",
        3,
    )

    identity = {
        "pipeline": {**keys, "type": kind, "revision": 1},
        "fingerprint": description.sources[0].fingerprint,
        **{"shuffle": True, "drop_last": True, "pad": False},
    }
    text = json.dumps(identity, separators=(",", ":"), sort_keys=True)
    assert description.signature == hashlib.sha256(text.encode()).hexdigest()[:32]


def test_free_form_text_is_sent_as_digests_that_expect_can_check():
    kwargs = {"count": 8, "database": {"login": "user=me key=hunter2"}}
    pipeline = {
        "type": "torch_dataset",
        "factory": "support.user_code:numbers_behind_a_login",
        "kwargs": kwargs,
    }
    assert b"hunter" not in dataset_of(pipeline).describe(REQUEST).SerializeToString()

    config = {"datasets": {"train": {"pipeline": pipeline}}}
    assert len(LocalLoader(config, batch_size=2, expect={"kwargs": kwargs})) == 4
    with pytest.raises(LoaderError, match=r"kwargs\.database\.login"):
        len(LocalLoader(config, batch_size=2, expect={"kwargs.database.login": "another"}))
