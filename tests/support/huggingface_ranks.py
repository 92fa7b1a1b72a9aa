"""Tries `batchclient.huggingface` on 1, 2 and 3 ranks: `python -m support.huggingface_ranks SERVER FOLDER`.

Importing the libraries costs more than all the training, so the ranks are forked from one process that has
done so. Each leaves its results in FOLDER/RANKS/RANK.json, for the tests to judge.

The datasets are those of tests/examples/conftest.py, in which a sample is its own number. Wherever Hugging
Face's behaviour is the standard, the same code also runs on a `DataLoader` of 37 numbers.
"""

import contextlib
import gc
import itertools
import json
import logging
import math
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from accelerate import Accelerator, skip_first_batches
from torch import nn
from torch.utils.data import DataLoader

from batchclient import LoaderError, RemoteLoader
from batchclient.huggingface import Trainer, prepare
from support.shared_receiver import shared_receiver

SAMPLES = [{"index": number} for number in range(37)]
BATCH_SIZE = 4
EPOCHS = 3
ACCUMULATION = 3


class Regression(nn.Module):
    """Its dropout makes the weights depend on the global generator too."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(1, 8), nn.Dropout(0.25), nn.Linear(8, 1)).double()
        self.trained_on = []

    def forward(self, index):
        if self.training:
            self.trained_on.append(index.tolist())
        inputs = index[:, None].double() / 37
        return {"loss": (self.layers(inputs) - inputs.sin()).square().mean(), "logits": index}


def served(server, dataset="numbers", batch_size=BATCH_SIZE, **options):
    return RemoteLoader(server, dataset, batch_size=batch_size, seed=7, **options)


def outcome(model, loader, **more):
    fetched = loader.stats()["batches"] if isinstance(loader, RemoteLoader) else None
    weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
    return {"batches": model.trained_on, "weights": weights, "fetched": fetched, **more}


@contextlib.contextmanager
def logged_warnings():
    messages = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())
    logging.getLogger("batchclient").addHandler(handler)
    yield messages
    logging.getLogger("batchclient").removeHandler(handler)


def refusal(function, *arguments):
    try:
        function(*arguments)
    except LoaderError as error:
        return str(error)
    return None


# Accelerate


def prepared(accelerator, loader):
    if isinstance(loader, DataLoader):
        return accelerator.prepare(loader)
    return prepare(accelerator, loader)


def train_with_accelerate(loader, *, save_in=None, resume=None, skips=False):
    """The loop of diffusers' scripts. With `skips`, it resumes as Transformers' scripts do."""
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=ACCUMULATION)
    regression = Regression()
    optimizer = torch.optim.AdamW(regression.parameters(), lr=0.1)
    batches = prepared(accelerator, loader)
    steps_per_epoch = math.ceil(len(batches) / ACCUMULATION)
    total = EPOCHS * steps_per_epoch * accelerator.num_processes
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / total)
    model, optimizer, batches, schedule = accelerator.prepare(regression, optimizer, batches, schedule)

    step = 0
    if resume:
        accelerator.load_state(resume)
        step = int(resume.name)
    rates = []
    for epoch in range(step // steps_per_epoch, EPOCHS):
        rest = batches
        if skips:
            rest = skip_first_batches(batches, (step - epoch * steps_per_epoch) * ACCUMULATION)
        for batch in rest:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch["index"])["loss"])
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            rates.append([schedule.get_last_lr()[0], accelerator.sync_gradients])
            step += accelerator.sync_gradients
            if save_in and accelerator.sync_gradients:
                accelerator.save_state(save_in / str(step))
    accelerator.wait_for_everyone()
    return outcome(regression, loader, rates=rates, steps=step, lengths=[len(batches), len(batches.dataset)])


def gathered(loader, key="index"):
    accelerator = Accelerator(cpu=True)
    found = {"tensors": [], "objects": []}
    for batch in prepared(accelerator, loader):
        numbers = torch.as_tensor(batch[key])
        found["tensors"] += accelerator.gather_for_metrics({"rows": numbers})["rows"].tolist()
        found["objects"] += accelerator.gather_for_metrics(numbers.tolist())
    return found


def accelerate_runs(server, folder):
    runs = {}
    for tail, drop_last in {"kept": False, "dropped": True}.items():
        plain = DataLoader(SAMPLES, BATCH_SIZE, drop_last=drop_last)
        runs[f"DataLoader, {tail}"] = train_with_accelerate(plain)
        runs[tail] = train_with_accelerate(served(server, drop_last=drop_last), save_in=folder / tail)

    steps_per_epoch = runs["kept"]["steps"] // EPOCHS
    moments = {"epoch end": steps_per_epoch, "mid-epoch": steps_per_epoch + 1}
    for (moment, step), skips in itertools.product(moments.items(), [False, True]):
        loader = served(server, drop_last=False)
        checkpoint = folder / "kept" / str(step)
        runs[f"{moment}, {skips=}"] = train_with_accelerate(loader, resume=checkpoint, skips=skips)

    runs["gathered"] = {
        "plain": gathered(served(server, "numbers_validation")),
        "padded": gathered(served(server, "numbers_validation", pad=True)),
        "bucketed": gathered(served(server, "bucketed_validation")),
        "packed": gathered(served(server, "packed_validation", batch_size=1)),
        "pyramid": gathered(served(server, "validation"), "input_ids"),
    }
    return runs


# Trainer


class SavesInsideAStep(transformers.TrainerCallback):
    """As Trainer does when its job is preempted: the step's batches are taken, and the weights unchanged."""

    trainer = None

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 1:
            self.trainer._save_checkpoint(self.trainer.model, trial=None)


def trainer_of(folder, kind=None, arguments=None, **parts):
    defaults = {
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "label_names": ["index"],
        "learning_rate": 0.1,
        "num_train_epochs": EPOCHS,
        "gradient_accumulation_steps": ACCUMULATION,
        "save_strategy": "no",
        "save_steps": 1,
        "dataloader_pin_memory": False,
    }
    args = transformers.TrainingArguments(str(folder), **{**defaults, **(arguments or {})})
    return (kind or Trainer)(Regression(), args, **parts)


def trained(trainer, loader, resume=None):
    trainer.train(resume_from_checkpoint=resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    rates = [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]
    return outcome(trainer.model, loader, rates=rates, steps=trainer.state.global_step)


def evaluated(folder, dataset, **arguments):
    def rows(prediction):
        return {"rows": prediction.predictions.tolist()}

    trainer = trainer_of(folder, arguments=arguments, eval_dataset={"one": dataset}, compute_metrics=rows)
    metrics = trainer.evaluate()
    return {
        "rows": metrics["eval_one_rows"],
        "loss": metrics["eval_one_loss"],
        "predicted": trainer.predict(dataset).predictions.tolist(),
    }


def trainer_runs(server, folder):
    def train(name, resume=None, arguments=None, **options):
        loader = served(server, **{"drop_last": False, **options})
        validation = served(server, "numbers_validation")
        trainer = trainer_of(folder / name, None, arguments, train_dataset=loader, eval_dataset=validation)
        return trained(trainer, loader, resume)

    logs = {"logging_steps": 1}
    plain = trainer_of(folder, None, {**logs, "per_device_train_batch_size": 4}, train_dataset=SAMPLES)
    runs = {"DataLoader": trained(plain, None)}
    saves = {"save_strategy": "steps"}
    runs["unbroken"] = train("unbroken", None, {**logs, **saves, "eval_strategy": "steps", "eval_steps": 2})
    steps_per_epoch = runs["unbroken"]["steps"] // EPOCHS
    mid_epoch = folder / "unbroken" / f"checkpoint-{steps_per_epoch + 1}"
    runs["epoch end"] = train("later", folder / "unbroken" / f"checkpoint-{steps_per_epoch}")
    runs["mid-epoch"] = train("later", mid_epoch)
    runs["other batch size"] = train("later", mid_epoch, {"num_train_epochs": 5}, batch_size=2)

    by_steps = {"max_steps": 6}
    runs["endless"] = train("endless", None, {**by_steps, **saves}, endless=True, pad=True)
    runs["endless, resumed"] = train(
        "later", folder / "endless/checkpoint-4", by_steps, endless=True, pad=True
    )

    class WithOwnGetter(Trainer):
        def get_train_dataloader(self):
            return loader

    class WithPrepare(transformers.Trainer):
        def get_train_dataloader(self):
            return prepare(self.accelerator, loader)

        def compute_loss(self, model, inputs, **kwargs):
            return model(inputs["index"])["loss"]

    for name, kind in {"own getter": WithOwnGetter, "prepare in a plain Trainer": WithPrepare}.items():
        loader = served(server, drop_last=False)
        runs[name] = trained(trainer_of(folder / "later", kind), loader, mid_epoch)

    preemption = SavesInsideAStep()
    loader = served(server, drop_last=False)
    preemption.trainer = trainer_of(folder / "preempted", train_dataset=loader, callbacks=[preemption])
    trained(preemption.trainer, loader)
    runs["preempted"] = train("later", folder / "preempted" / "checkpoint-1")

    runs["evaluated"] = {
        "DataLoader": evaluated(folder, SAMPLES, per_device_eval_batch_size=BATCH_SIZE),
        "plain": evaluated(folder, served(server, "numbers_validation")),
        "padded": evaluated(folder, served(server, "numbers_validation", pad=True)),
        "not marked": evaluated(folder, served(server)),
        "bucketed": evaluated(folder, served(server, "bucketed_validation")),
        "packed": evaluated(folder, served(server, "packed_validation", batch_size=1)),
    }
    return runs


def mistakes(server, folder):
    plain = trainer_of(folder, transformers.Trainer, train_dataset=served(server))
    loader = served(server)
    arguments = {"eval_on_start": True}
    doubled = trainer_of(folder, None, arguments, train_dataset=loader, eval_dataset=loader)
    found = {"one loader for both": refusal(doubled.train)}
    if plain.accelerator.num_processes == 1:
        found["plain Trainer"] = refusal(plain.train)
    found["collator"] = refusal(trainer_of(folder, data_collator=torch.stack).evaluate, served(server))
    return found


@shared_receiver()
def run_rank(rank, ranks, server, folder):
    if ranks > 1:
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        # Accelerate insists on these two, though the ranks meet in a file.
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        dist.init_process_group("gloo", (folder / "meeting").as_uri(), rank=rank, world_size=ranks)
    with logged_warnings() as warnings:
        runs = {"accelerate": accelerate_runs(server, folder), "trainer": trainer_runs(server, folder)}
    runs |= {"warnings": warnings, "mistakes": mistakes(server, folder)}
    (folder / f"{rank}.json").write_text(json.dumps(runs))
    if ranks > 1:
        dist.barrier()


def main(server, root):
    # Trainer collects garbage before each run, which takes long with all these modules in the heap.
    gc.freeze()
    for ranks in (1, 2, 3):
        folder = Path(root, str(ranks))
        folder.mkdir()
        torch.multiprocessing.start_processes(run_rank, (ranks, server, folder), ranks, start_method="fork")


if __name__ == "__main__":
    main(*sys.argv[1:])
