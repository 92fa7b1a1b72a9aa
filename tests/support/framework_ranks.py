"""What each rank runs in the framework tests: `python -m support.framework_ranks JOB SERVER FOLDER`.

A job runs an example several times in one process, because importing a framework costs more than training.
It leaves what the model was given in FOLDER/RANK.json, for the tests to judge.
"""

import contextlib
import hashlib
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from batchclient import RemoteLoader
from support.shared_receiver import shared_receiver


def digest(*tensors):
    return hashlib.sha256(b"".join(t.detach().contiguous().numpy().tobytes() for t in tensors)).hexdigest()


def summary(batch):
    """Each test image is a class of its own, so labels tell which images a batch has."""
    return {"labels": batch["input_ids"], "digest": digest(batch["pixel_values"], batch["target_values"])}


@contextlib.contextmanager
def recording(model_name, summarise=summary):
    """What the model of that class is given, and its weights at the end."""
    seen = {"train": [], "validation": []}
    models = []

    def record(module, inputs):
        if type(module).__name__ == model_name:
            models[:] = [module]
            seen["train" if module.training else "validation"].append(summarise(inputs[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        yield seen
    seen["weights"] = digest(*models[0].parameters())


@shared_receiver()
def lightning_job(server, folder):
    import lightning
    import train_lightning as example
    from lightning.pytorch.callbacks import ModelCheckpoint

    def run_example(name, *words):
        words = ["--server", server, "--devices", 2, "--epochs", 2, "--batch-size", 4, *words]
        with recording("PatchFlow") as seen:
            example.main(list(map(str, [*words, "--output", folder / name])))
        return seen

    def fit(resume=None, **options):
        torch.manual_seed(0)
        options = {"enable_checkpointing": "callbacks" in options, **options}
        trainer = lightning.Trainer(
            devices=2, max_epochs=2, logger=False, enable_progress_bar=False, **options
        )
        with recording("PatchFlow") as seen:
            trainer.fit(example.FlowModule(), example.ServedData(server, 4), ckpt_path=resume)
        return seen

    runs = {"unbroken": run_example("unbroken", "--save-every", 1)}
    for step in (2, 5, 7):
        [checkpoint] = (folder / "unbroken").glob(f"*step={step}.ckpt")
        runs[f"from step {step}"] = run_example(f"from-{step}", "--resume", checkpoint)

    for name, options in {"epoch end": {}, "validation": {"val_check_interval": 3}}.items():
        saving = ModelCheckpoint(folder / name, "{epoch}", save_top_k=-1)
        runs[f"saving at {name}"] = fit(callbacks=[saving], num_sanity_val_steps=0, **options)
        runs[f"from {name}"] = fit(resume=folder / name / "epoch=0.ckpt", **options)

    runs["limited"] = fit(limit_val_batches=2, num_sanity_val_steps=1)

    class WithoutSchedule(example.FlowModule):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    def fit_endless(resume=None, **options):
        """With no data module, so Lightning itself saves and loads the cursor."""
        torch.manual_seed(0)
        trainer = lightning.Trainer(
            devices=2, max_steps=8, limit_val_batches=0, logger=False, enable_progress_bar=False, **options
        )
        with (
            recording("PatchFlow") as seen,
            RemoteLoader(server, batch_size=4, seed=42, endless=True) as data,
        ):
            trainer.fit(WithoutSchedule(), data, ckpt_path=resume)
        return seen

    for name, options in {"endless": {}, "endless in short epochs": {"limit_train_batches": 3}}.items():
        saving = ModelCheckpoint(folder / name, "{step}", every_n_train_steps=1, save_top_k=-1)
        runs[name] = fit_endless(callbacks=[saving], **options)
        for step in (3, 5):
            checkpoint = folder / name / f"step={step}.ckpt"
            runs[f"{name}, from step {step}"] = fit_endless(checkpoint, enable_checkpointing=False, **options)
    return runs


def accelerate_example(server, folder):
    import train_accelerate as example
    from accelerate import Accelerator

    def main(words):
        example.train(Accelerator(cpu=True), example.parse_arguments(words))

    return run_and_resume(main, server, folder, "step-{}")


def transformers_example(server, folder):
    import train_transformers as example

    return run_and_resume(example.main, server, folder, "checkpoint-{}")


def run_and_resume(main, server, folder, checkpoint_name):
    def run(name, *words):
        words = ["--server", server, "--epochs", 2, "--batch-size", 4, "--output", folder / name, *words]
        with recording("PatchFlow") as seen:
            main(list(map(str, words)))
        dist.barrier()
        return seen

    runs = {"unbroken": run("unbroken", "--save-every", 1)}
    for step in (2, 5, 7):
        runs[f"from step {step}"] = run(
            "later", "--resume", folder / "unbroken" / checkpoint_name.format(step)
        )
    return runs


@shared_receiver()
def huggingface_job(server, folder):
    return {
        "accelerate": accelerate_example(server, folder / "accelerate"),
        "transformers": transformers_example(server, folder / "transformers"),
    }


def model_parallel_job(server, folder):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    loader = RemoteLoader(server, batch_size=4, process_group=mesh.get_group("data"))
    with loader:
        return {"train": list(map(summary, loader)), "cursor": loader.state_dict()}


def diffusers_job(server, folder):
    import train_diffusers as example

    def summarise(batch):
        return {
            "shape": batch["images"].shape,
            "captions": batch["captions"],
            "tokens": batch["text"].input_ids.tolist(),
            "digest": digest(batch["images"]),
        }

    words = ["--server", server, "--checkpoint", folder, "--steps", 8, "--save-every", 4, "--vocabulary", 16]
    with recording("TextToImage", summarise) as seen:
        example.train(example.parse_arguments(list(map(str, words))), example.start_ranks())
    return seen


if __name__ == "__main__":
    job, server, folder_name = sys.argv[1:]
    folder = Path(folder_name)
    result = globals()[f"{job}_job"](server, folder)
    (folder / f"{os.environ.get('RANK', 'alone')}.json").write_text(json.dumps(result))
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
