"""Tiny, randomly initialised Hugging Face models, made with no download."""

import string
from pathlib import Path

import torch

WORDS = ("a", "an", "of", "the", "photo", "picture", "cat", "dog", "red", "blue", "number")
VOCABULARY = ("<pad>", "<unk>", "<start>", "<end>", *WORDS, *string.digits, ",", "*")


def write_tokenizer(folder, max_length=12):
    """A tokenizer of `VOCABULARY` that loads with `AutoTokenizer`. Returns `folder`."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Whitespace(), pre_tokenizers.Digits(individual_digits=True)]
    )
    core.post_processor = processors.TemplateProcessing(
        single="<start> $A <end>", special_tokens=[("<start>", 2), ("<end>", 3)]
    )
    PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        unk_token="<unk>",
        bos_token="<start>",
        eos_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
        **({"model_max_length": max_length} if max_length else {}),
    ).save_pretrained(folder)
    return Path(folder)


def write_text_encoder(folder, seed=0, dim=16, max_length=12):
    """A `CLIPTextModel` for `write_tokenizer`'s tokens. Returns `folder`."""
    from transformers import CLIPTextConfig, CLIPTextModel

    config = CLIPTextConfig(
        vocab_size=len(VOCABULARY),
        hidden_size=dim,
        intermediate_size=dim,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=max_length,
        pad_token_id=0,
        bos_token_id=2,
        eos_token_id=3,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        CLIPTextModel(config).save_pretrained(folder)
    return Path(folder)


def write_t5(folder):
    """A `T5EncoderModel` for `write_tokenizer`'s tokens. Returns `folder`."""
    from transformers import T5Config, T5EncoderModel

    config = T5Config(vocab_size=len(VOCABULARY), d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        T5EncoderModel(config).save_pretrained(folder)
    return Path(folder)


def write_vae(folder, seed=0, scaling_factor=0.18215, **config):
    """An `AutoencoderKL` that gives 4 channels at an eighth of the size. Returns `folder`."""
    from diffusers import AutoencoderKL

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(4,) * 4,
            norm_num_groups=2,
            scaling_factor=scaling_factor,
            **config,
        ).save_pretrained(folder)
    return Path(folder)
