"""Train the model of train.py with Accelerate.

    batchserver --config imagenet_pyramid.yaml
    accelerate launch examples/train_accelerate.py --server 127.0.0.1:50051 --output runs/accelerate

Add `--resume runs/accelerate/step-10` to go on, from the middle of an epoch too.
"""

import argparse
from pathlib import Path

import torch
from accelerate import Accelerator  # type: ignore[import-untyped]
from train import PIPELINE, PatchFlow

from batchclient import RemoteLoader


def train(accelerator: Accelerator, args: argparse.Namespace) -> None:
    torch.manual_seed(0)
    model = PatchFlow()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = RemoteLoader(
        args.server, batch_size=args.batch_size, seed=42, device=accelerator.device, expect=PIPELINE
    )
    # The loader is sharded already. `prepare` returns it as it is, so it needs `device` and registering.
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    accelerator.register_for_checkpointing(loader)
    if args.resume:
        accelerator.load_state(args.resume)

    with loader:
        for epoch in range(loader.epoch, args.epochs):
            loader.set_epoch(epoch)  # keeps a position that has just been loaded
            for batch in loader:
                loss = model(batch)
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
                step = loader.state_dict()["step"]
                if step % args.save_every == 0:
                    accelerator.print(f"step {step}  epoch {epoch}  loss {loss.item():.4f}")
                    accelerator.save_state(args.output / f"step-{step}")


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
