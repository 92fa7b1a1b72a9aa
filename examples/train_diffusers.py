"""Train a tiny text-to-image UNet on bucketed, tokenised shards, with validation and accumulation.

    python examples/make_demo_shards.py runs/data
    DATA=runs/data batchserver --config examples/bucketed_shards.yaml
    torchrun --standalone --nproc-per-node 2 examples/train_diffusers.py --server 127.0.0.1:50051 \\
        --checkpoint runs/unet --steps 20
    python examples/train_diffusers.py --server 127.0.0.1:50051 --checkpoint runs/unet --steps 40

The second run goes on with one rank. Each optimiser step has the samples that it would have had with two.
"""

import argparse
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from diffusers import DDPMScheduler, UNet2DConditionModel
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from train import log, resume, save, start_ranks

from batchclient import RemoteLoader

SIZE_KEYS = ("original_size_as_tuple", "crop_coords_top_left", "target_size_as_tuple")


class TextToImage(nn.Module):
    """Denoises pixels, conditioned on tokens and on SDXL's sizes. Returns each sample's loss."""

    def __init__(self, vocabulary: int, width: int = 16) -> None:
        super().__init__()
        self.schedule = DDPMScheduler()
        self.words = nn.Embedding(vocabulary, width)
        self.unet = UNet2DConditionModel(
            in_channels=3,
            out_channels=3,
            block_out_channels=(width, width),
            down_block_types=("DownBlock2D", "DownBlock2D"),
            up_block_types=("UpBlock2D", "UpBlock2D"),
            layers_per_block=1,
            norm_num_groups=4,
            cross_attention_dim=width,
            attention_head_dim=2,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=width + 6 * 4,
        )

    def forward(self, batch: dict[str, Any], generator: torch.Generator) -> torch.Tensor:
        images = batch["images"].permute(0, 3, 1, 2)
        noise = torch.randn(images.shape, generator=generator, device=images.device)
        timesteps = torch.randint(
            len(self.schedule), (len(images),), generator=generator, device=images.device
        )
        text = self.words(batch["text"].input_ids)
        added = {"text_embeds": text.mean(1), "time_ids": torch.cat([batch[key] for key in SIZE_KEYS], 1)}
        noisy = self.schedule.add_noise(images, noise, timesteps)
        predicted: torch.Tensor = self.unet(noisy, timesteps, text, added_cond_kwargs=added).sample
        return (predicted - noise).square().mean((1, 2, 3))


def batch_generator(loader: RemoteLoader, device: torch.device) -> torch.Generator:
    """Seeded by the last batch's address, so that its noise too is the same on whichever rank gets it."""
    assert loader.last_batch
    address = (loader.last_batch.seed, loader.last_batch.epoch, loader.last_batch.offset)
    return torch.Generator(device).manual_seed(hash(address))


@torch.no_grad()
def validate(model: TextToImage, loader: RemoteLoader, device: torch.device) -> str:
    """Ranks may have unequally many batches, so `model` is unwrapped and they meet only at the end."""
    totals = torch.zeros(2, device=device)
    model.eval()
    for batch in loader:
        losses = model(batch, batch_generator(loader, device))
        totals[0] += losses.sum()
        totals[1] += len(losses)
    model.train()
    if dist.is_initialized():
        dist.all_reduce(totals)
    return f"validation loss {totals[0] / totals[1]:.4f} over {totals[1]:.0f} samples"


def averaging_gradients(model: nn.Module, now: bool) -> AbstractContextManager[None]:
    """Ranks need to exchange gradients only in an optimiser step's last backward pass."""
    if isinstance(model, DistributedDataParallel) and not now:
        return model.no_sync()
    return nullcontext()


def train(args: argparse.Namespace, device: torch.device) -> None:
    torch.manual_seed(0)
    model = TextToImage(args.vocabulary).to(device)
    parallel: nn.Module = model
    world_size = 1
    if dist.is_initialized():
        parallel = DistributedDataParallel(model)
        world_size = dist.get_world_size()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    accumulations = args.global_batch_size // (world_size * args.batch_size)

    options = {"batch_size": args.batch_size, "device": device, "expect": {"type": "sdxl"}}
    loader = RemoteLoader(args.server, endless=True, global_batch_size=args.global_batch_size, **options)
    with loader, RemoteLoader(args.server, "validation", **options) as validation:
        log(f"{loader.num_samples} samples an epoch; {world_size} ranks x {accumulations} accumulations")
        done = resume(args.checkpoint, model, optimizer, loader)
        log(f"step {done}  {validate(model, validation, device)}")
        batches = iter(loader)
        for step in range(done + 1, args.steps + 1):
            for number in range(1, accumulations + 1):
                batch = next(batches)
                with averaging_gradients(parallel, now=number == accumulations):
                    losses = parallel(batch, batch_generator(loader, device))
                    (losses.mean() / accumulations).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == args.steps or step % args.save_every == 0:
                log(f"step {step}  {validate(model, validation, device)}")
                save(args.checkpoint, step, model, optimizer, loader)


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--server", required=True, help="HOST:PORT")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder that all ranks share")
    parser.add_argument("--steps", type=int, default=40, help="optimiser steps in the whole run")
    parser.add_argument("--save-every", type=int, default=10, help="steps; validation runs as often")
    parser.add_argument("--batch-size", type=int, default=4, help="with buckets, fixed for the whole run")
    parser.add_argument("--global-batch-size", type=int, default=16, help="samples in an optimiser step")
    parser.add_argument(
        "--vocabulary", type=int, default=49408, help="at least the tokenizer's (CLIP's fits)"
    )
    return parser.parse_args(argv)


if __name__ == "__main__":
    train(parse_arguments(), start_ranks())
    if dist.is_initialized():
        dist.destroy_process_group()
