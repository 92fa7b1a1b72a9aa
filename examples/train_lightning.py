"""Train the model of train.py with Lightning.

    batchserver --config examples/pyramid_with_validation.yaml
    python examples/train_lightning.py --server 127.0.0.1:50051 --devices 2 --output runs/lightning

Add `--resume runs/lightning/last.ckpt` to go on, from the middle of an epoch too.
"""

import argparse
from typing import Any

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from train import PIPELINE, PatchFlow

from batchclient import RemoteLoader


class ServedData(lightning.LightningDataModule):
    def __init__(self, server: str, batch_size: int) -> None:
        super().__init__()
        # Loaders learn their rank at first use, when Lightning has started its processes.
        self.train = RemoteLoader(server, "train", batch_size=batch_size, seed=42, expect=PIPELINE)
        self.validation = RemoteLoader(server, "validation", batch_size=batch_size, expect=PIPELINE)

    def train_dataloader(self) -> RemoteLoader:
        return self.train

    def val_dataloader(self) -> RemoteLoader:
        return self.validation

    # Lightning saves a loader's state by itself, but does not restore it once `estimated_stepping_batches`
    # has been read. It always restores a data module's.
    def state_dict(self) -> dict[str, Any]:
        return self.train.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.train.load_state_dict(state_dict)

    def teardown(self, stage: str) -> None:
        self.train.close()
        self.validation.close()


class FlowModule(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = PatchFlow()

    def training_step(self, batch: dict[str, Any]) -> torch.Tensor:
        loss: torch.Tensor = self.model(batch)
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: dict[str, Any]) -> None:
        size = len(batch["input_ids"])
        self.log("validation_loss", self.model(batch), batch_size=size, sync_dist=True, prog_bar=True)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-2, total_steps=steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--server", required=True, help="HOST:PORT")
    parser.add_argument("--output", required=True, help="a folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    saving = ModelCheckpoint(args.output, every_n_train_steps=args.save_every, save_top_k=-1, save_last=True)
    trainer = lightning.Trainer(
        devices=args.devices, max_epochs=args.epochs, callbacks=[saving], logger=False
    )
    trainer.fit(FlowModule(), datamodule=ServedData(args.server, args.batch_size), ckpt_path=args.resume)


if __name__ == "__main__":
    main()
