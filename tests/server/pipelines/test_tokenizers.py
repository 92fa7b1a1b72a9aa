"""A tokenizer gives the tokens that transformers gives, whether or not its backend is called directly."""

import string

import numpy as np
import pytest
from transformers import AutoTokenizer, CodeLlamaTokenizer

from batchserver.pipelines.models.tokenizers import Tokenizer
from support.tiny_models import write_tokenizer

CAPTIONS = ["a photo of a cat", "", "a <FILL_ME> cat", "cat " * 30]


def write_code_llama(folder):
    """Its class splits a text at `<FILL_ME>`, which its backend knows nothing of."""
    pieces = ["<unk>", "<s>", "</s>", "\u2581", *string.ascii_letters]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    tokenizer = CodeLlamaTokenizer(vocab=vocabulary, merges=[], pad_token="</s>", model_max_length=24)
    tokenizer.save_pretrained(folder)


@pytest.mark.parametrize("padding", ["max_length", "longest"])
@pytest.mark.parametrize(("write", "is_direct"), [(write_tokenizer, True), (write_code_llama, False)])
def test_tokens_equal_those_of_transformers(tmp_path, write, is_direct, padding):
    write(tmp_path)
    tokenizer = Tokenizer(path=str(tmp_path), padding=padding)
    assert ("standalone" in tokenizer.traits()) == is_direct
    for captions in (CAPTIONS, CAPTIONS[:2]):
        expected = AutoTokenizer.from_pretrained(tmp_path)(captions, padding=padding, truncation=True)
        encoded = tokenizer.encode(captions)
        assert encoded.keys() == expected.keys()
        assert all(np.array_equal(encoded[key], rows) for key, rows in expected.items())
