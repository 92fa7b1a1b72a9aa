"""Train the model of train.py with Accelerate.

    batchserver --config imagenet_pyramid.yaml
    accelerate launch examples/train_accelerate.py --server 127.0.0.1:50051 --output runs/accelerate

Add `--resume runs/accelerate/step-10` to go on, from the middle of an epoch too.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator
from train import PIPELINE, PatchFlow

from batchclient import RemoteLoader, huggingface


def train(accelerator: Accelerator, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = PatchFlow()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = RemoteLoader(
        args.server, batch_size=args.batch_size, seed=42, device=accelerator.device, expect=PIPELINE
    )
    batches = huggingface.prepare(accelerator, loader)
    model, optimizer = accelerator.prepare(model, optimizer)
    if args.resume:
        accelerator.load_state(args.resume)

    with loader:
        for epoch in range(loader.epoch, args.epochs):
            batches.set_epoch(epoch)  # keeps a position that has just been loaded
            for batch in batches:
                loss = model(batch)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                assert loader.last_batch
                steps_done = loader.last_batch.step + 1
                if steps_done % args.save_every == 0:
                    accelerator.print(f"step {steps_done}  epoch {epoch}  loss {loss.item():.4f}")
                    accelerator.save_state(args.output / f"step-{steps_done}")


def parse_arguments(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--server", required=True, help="HOST:PORT")
    parser.add_argument("--output", type=Path, required=True, help="a folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    return parser.parse_args(argv)


if __name__ == "__main__":
    # Without `cpu`, ranks on a machine with no GPU would each train alone.
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    train(accelerator, parse_arguments())
    accelerator.end_training()
