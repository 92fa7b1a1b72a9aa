"""Train the model of train.py with Transformers' Trainer.

    batchserver --config examples/pyramid_with_validation.yaml
    torchrun --standalone --nproc-per-node 2 examples/train_transformers.py --server 127.0.0.1:50051 \\
        --output runs/trainer

Add `--resume runs/trainer/checkpoint-10` to go on, from the middle of an epoch too.
"""

import argparse
from typing import Any

import torch
from torch import nn
from train import PIPELINE, PatchFlow
from transformers import TrainingArguments

from batchclient import RemoteLoader, huggingface


class FlowModel(nn.Module):
    """Trainer passes a batch's keys as arguments, and takes the loss from a dict."""

    def __init__(self) -> None:
        super().__init__()
        self.flow = PatchFlow()

    def forward(self, **batch: Any) -> dict[str, torch.Tensor]:
        return {"loss": self.flow(batch)}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--server", required=True, help="HOST:PORT")
    parser.add_argument("--output", required=True, help="a folder for checkpoints")
    parser.add_argument("--resume", help="a checkpoint")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=8, help="on each rank")
    parser.add_argument("--save-every", type=int, default=10, help="steps")
    args = parser.parse_args(argv)

    settings = TrainingArguments(
        args.output,
        num_train_epochs=args.epochs,
        learning_rate=1e-2,
        save_steps=args.save_every,
        eval_strategy="epoch",
        label_names=["target_values"],  # Trainer evaluates the loss only of batches that have labels
        remove_unused_columns=False,  # `forward` names none of the keys
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    torch.manual_seed(0)
    train = RemoteLoader(args.server, "train", batch_size=args.batch_size, seed=42, expect=PIPELINE)
    validation = RemoteLoader(args.server, "validation", batch_size=args.batch_size, expect=PIPELINE)
    with train, validation:
        trainer = huggingface.Trainer(FlowModel(), settings, train_dataset=train, eval_dataset=validation)
        trainer.train(resume_from_checkpoint=args.resume)


if __name__ == "__main__":
    main()
