"""Train a tiny transformer to restore the hidden patches of packed images and clips.

    python examples/make_demo_clips.py demo-clips
    DATA=demo-clips batchserver --config examples/packed_clips.yaml
    torchrun --standalone --nproc-per-node 2 examples/train_packs.py --server 127.0.0.1:50051 \\
        --checkpoint runs/packs --steps 50
    python examples/train_packs.py --server 127.0.0.1:50051 --checkpoint runs/packs --steps 100

The last command goes on with the very next pack, though it has one rank where there were two.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from train import log, resume, save, start_ranks

from batchclient import LoaderError, RemoteLoader

TOKENS = 256
PATCH_VALUES = 4 * 8 * 8 * 3


def coordinates(grids: torch.Tensor) -> torch.Tensor:
    """Each token's time, row and column within its own sample, in the order of the sequence."""
    of_samples = [torch.cartesian_prod(*map(torch.arange, grid)) for grid in grids.tolist()]
    return torch.cat(of_samples).to(grids.device, torch.float32)


class PackedTransformer(nn.Module):
    """Returns the loss."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patch = nn.Linear(PATCH_VALUES, width)
        self.place = nn.Linear(3, width)
        self.block = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0, norm_first=True)
        self.restored = nn.Linear(width, PATCH_VALUES)

    def forward(self, batch: dict[str, Any], is_hidden: torch.Tensor) -> torch.Tensor:
        patches = batch["patches"]
        tokens = self.patch(patches.masked_fill(is_hidden[:, None], 0)) + self.place(
            coordinates(batch["grids"])
        )
        # A token attends to its own sample alone. flash_attn_varlen_func does this from cu_seqlens and
        # max_seqlen, with no mask.
        sample = torch.repeat_interleave(batch["cu_seqlens"].diff())
        restored = self.restored(self.block(tokens, src_mask=sample[:, None] != sample))
        # Dividing by the budget gives each token the same weight, also in a pack that is not full.
        errors = (restored - patches)[is_hidden].square().mean(dim=1)
        loss: torch.Tensor = errors.sum() / TOKENS
        return loss


def train(args: argparse.Namespace, loader: RemoteLoader, device: torch.device) -> None:
    torch.manual_seed(0)
    model: nn.Module = PackedTransformer().to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    done = resume(args.checkpoint, model, optimizer, loader)
    for step, batch in zip(range(done + 1, args.steps + 1), loader, strict=False):
        pack = loader.last_batch
        assert pack
        # Keyed by the pack, so that it has the same mask on whichever rank it arrives.
        generator = torch.Generator().manual_seed(hash((pack.epoch, pack.offset)))
        is_hidden = torch.rand(len(batch["patches"]), generator=generator) < 0.5
        loss = model(batch, is_hidden.to(device))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        log(
            f"step {step}  epoch {pack.epoch}  pack {pack.offset}  {pack.size} samples  "
            f"{len(is_hidden)} tokens  loss {loss.item():.4f}"
        )
        if step == args.steps or step % 50 == 0:
            save(args.checkpoint, step, model, optimizer, loader)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--server", required=True, help="HOST:PORT, several joined by commas, or dir:FOLDER")
    parser.add_argument("--checkpoint", type=Path, required=True, help="a folder that all ranks share")
    parser.add_argument("--steps", type=int, default=100, help="in the whole run (default: %(default)s)")
    args = parser.parse_args()
    device = start_ranks()
    try:
        # A batch is one pack. The server's `packing` says how large that is.
        loader = RemoteLoader(args.server, "packs", batch_size=1, seed=42, endless=True, device=device)
    except ValueError as error:
        parser.error(str(error))
    try:
        with loader:
            train(args, loader, device)
    except LoaderError as error:
        raise SystemExit(f"error: {error}") from None
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
