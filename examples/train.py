"""Train a tiny flow model on pyramid batches, alone or under torchrun.

    batchserver --config imagenet_pyramid.yaml
    torchrun --standalone --nproc-per-node 2 examples/train.py --server 127.0.0.1:50051 --checkpoint runs/flow

Kill it at any time: the same command goes on from the last checkpoint, on any number of ranks.
"""

import argparse
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim import Optimizer

from batchclient import LoaderError, RemoteLoader

# What the model assumes. The loader refuses a server whose pipeline has other values.
PIPELINE = {"type": "pyramid_flow", "patch_size": 4, "num_stages": 4, "num_train_timesteps": 1000}


class PatchFlow(nn.Module):
    """Predicts each patch's velocity from the patch, its image's class and its timestep. Returns the loss."""

    def __init__(self, width: int = 96, patch_values: int = 3 * 4 * 4, classes: int = 1000) -> None:
        super().__init__()
        self.patch = nn.Linear(patch_values, width)
        self.label = nn.Embedding.from_pretrained(torch.zeros(classes, width), freeze=False)
        self.time = nn.Linear(1, width)
        self.velocity = nn.Sequential(nn.SiLU(), nn.Linear(width, patch_values))

    def forward(self, batch: dict[str, Any]) -> torch.Tensor:
        patches = batch["pixel_values"]
        labels = torch.tensor(batch["input_ids"], device=patches.device)
        condition = self.label(labels) + self.time(batch["timesteps"][:, None] / 1000)
        # The images' patches are packed end to end, so each image's row is repeated for its patches.
        condition = condition.repeat_interleave(batch["cumsum_q_len"].diff(), 0, output_size=len(patches))
        return nn.functional.mse_loss(self.velocity(self.patch(patches) + condition), batch["target_values"])


def start_ranks() -> torch.device:
    """Join torchrun's other ranks, if there are any, and return this rank's device."""
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if "RANK" in os.environ:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    else:
        warnings.filterwarnings("ignore", "torch.distributed is disabled")  # checkpoints work without it
    return device


def save(folder: Path, step: int, model: nn.Module, optimizer: Optimizer, loader: RemoteLoader) -> None:
    weights, moments = get_state_dict(model, optimizer)
    state = {"model": weights, "optimizer": moments, "loader": loader}
    dcp.save(state, checkpoint_id=folder / f"step-{step:09}")


def resume(folder: Path, model: nn.Module, optimizer: Optimizer, loader: RemoteLoader) -> int:
    """Load the last checkpoint, if there is one, and return its step."""
    # `.metadata` is written last, so a checkpoint that was cut short has none.
    last = max((file.parent for file in folder.glob("step-*/.metadata")), default=None)
    if last is None:
        return 0
    weights, moments = get_state_dict(model, optimizer)
    dcp.load({"model": weights, "optimizer": moments, "loader": loader}, checkpoint_id=last)
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=moments)
    log(f"resuming from {last}")
    return int(last.name.removeprefix("step-"))


def log(line: str) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(line, flush=True)


def train(args: argparse.Namespace, loader: RemoteLoader, device: torch.device) -> None:
    torch.manual_seed(0)
    model: nn.Module = PatchFlow().to(device)
    if dist.is_initialized():
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

    with loader:
        done = 0
        if args.checkpoint:
            done = resume(args.checkpoint, model, optimizer, loader)
        batches = iter(loader)
        for step in range(done + 1, args.steps + 1):
            loss = model(next(batches))
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (1, args.steps) or step % 10 == 0:
                log(f"step {step}  epoch {loader.epoch}  loss {loss.item():.4f}")
            if args.checkpoint and (step == args.steps or step % args.save_every == 0):
                save(args.checkpoint, step, model, optimizer, loader)

        log(f"done; waited for data {loader.stats()['wait_share']:.0%} of the time")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--server", required=True, help="HOST:PORT, several joined by commas, or dir:FOLDER")
    parser.add_argument("--steps", type=int, default=100, help="in the whole run (default: %(default)s)")
    parser.add_argument("--batch-size", type=int, default=8, help="on each rank (default: %(default)s)")
    parser.add_argument("--checkpoint", type=Path, help="a folder that all ranks share")
    parser.add_argument("--save-every", type=int, default=50, help="steps (default: %(default)s)")
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.save_every) < 1:
        parser.error("--steps, --batch-size and --save-every must be at least 1")
    device = start_ranks()
    try:
        loader = RemoteLoader(
            args.server, batch_size=args.batch_size, seed=42, endless=True, device=device, expect=PIPELINE
        )
    except ValueError as error:
        parser.error(str(error))
    try:
        train(args, loader, device)
    except LoaderError as error:
        raise SystemExit(f"error: {error}") from None
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
