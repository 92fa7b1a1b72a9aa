"""A subclass of Transformers' `Trainer` that accepts loaders in place of datasets.

Trainer fetches all batches of an optimiser step before it trains on the first, and it can save at any moment.
So a checkpoint must hold the cursor from just after the last optimiser step, which matches the saved weights,
and not the loader's current cursor.
"""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import transformers
from torch.utils.data import default_collate
from transformers import DataCollatorWithPadding

from batchclient.errors import CursorMismatch, LoaderError
from batchclient.huggingface.prepared import PreparedLoader
from batchclient.loader import Loader, tracker_of
from batchproto.stream.checkpoint import Checkpoint
from batchproto.stream.schedule import Place

CURSOR_FILE = "loader_cursor.json"


class Trainer(transformers.Trainer):
    """Accepts a loader wherever `transformers.Trainer` accepts a dataset. Ordinary datasets still work.

    A loader's batches are already collated, so its own batch size, seed and tail apply. The collator is
    called only by a `LocalLoader` of a `Dataset` or `DataLoader` that has no `collate_fn` of its own.
    `remove_unused_columns` applies to the batch's keys. A subclass may also return loaders from
    `get_train_dataloader` and its siblings.

    On several processes, a training tail that the loader keeps is padded. It is split instead if the loader
    was made from a `Dataset` or a `DataLoader`, or if the config has `pad: false`. `eval_loss` includes
    padding only if there are fewer samples than processes.

    Each checkpoint holds the cursor in `loader_cursor.json`. Without that file, as under `save_only_model`,
    Trainer's count of steps positions the loader. To resume on changed data, give `on_mismatch` to the
    loader's constructor.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._trained = _TrainedCursor()
        self.add_callback(self._trained)
        # The getters are wrapped on the instance, so that a subclass's overrides may return loaders too.
        getters = {
            "get_train_dataloader": self._prepare_to_train,
            "get_eval_dataloader": self._prepare_to_evaluate,
            "get_test_dataloader": self._prepare_to_evaluate,
        }
        for name, prepare in getters.items():
            setattr(self, name, partial(_get_prepared, getattr(self, name), prepare))

    def get_train_dataloader(self) -> Any:
        if isinstance(self.train_dataset, Loader):
            return self.train_dataset
        return super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        chosen = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(chosen, str):
            chosen = self.eval_dataset[chosen]
        if isinstance(chosen, Loader):
            return chosen
        return super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        if isinstance(test_dataset, Loader):
            return test_dataset
        return super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        self.gather_function = partial(
            self.accelerator.gather_for_metrics, use_gather_object=self.args.eval_use_gather_object
        )
        # Trainer weighs each batch's loss by the batch size in its arguments.
        configured = self.args.per_device_eval_batch_size
        self.args.per_device_eval_batch_size = self._per_device(dataloader.loader)
        try:
            with self._weighing_packs(dataloader.loader):
                return super().evaluation_loop(dataloader, *args, **kwargs)
        finally:
            self.args.per_device_eval_batch_size = configured

    @contextmanager
    def _weighing_packs(self, loader: Loader) -> Iterator[None]:
        """Weigh each pack's loss by its number of samples. Trainer would use the batch size, which is 1."""
        prediction_step = self.prediction_step

        def weighed_step(*args: Any, **kwargs: Any) -> Any:
            loss, *outputs = prediction_step(*args, **kwargs)
            assert loader.last_batch
            if loss is not None:
                loss = loss.repeat(loader.last_batch.size)
            return loss, *outputs

        # The method is replaced on the instance, so that a subclass's override is weighed too.
        if tracker_of(loader).ready_cursor().plan.description.packed:
            self.__dict__["prediction_step"] = weighed_step
        try:
            yield
        finally:
            if self.prediction_step is weighed_step:
                self.__dict__["prediction_step"] = prediction_step

    # Preparing loaders

    def _prepare_to_train(self, loader: Loader) -> PreparedLoader:
        if self.args.auto_find_batch_size:
            raise LoaderError("auto_find_batch_size cannot change a loader's batch size; turn it off")
        self._give_the_collator_to(loader)
        tracker = tracker_of(loader)
        if not tracker.options.is_sharded:
            tracker.change_options(is_sharded=True)
        # Padding repeats samples, and how many depends on the number of processes. A script's DataLoader and
        # a config with `pad: false` keep their tail, if each process still has a batch in every step.
        cursor = tracker.ready_cursor()
        description = cursor.plan.description
        keeps_tail = hasattr(loader, "collate_fn") or (description.HasField("pad") and not description.pad)
        can_keep_tail = keeps_tail and cursor.layout.has_equal_steps(Place())
        prepared = self._prepare_loader(loader, even_batches=False if can_keep_tail else None)
        # Trainer uses these values to count samples, and passes them to DeepSpeed.
        self.args.per_device_train_batch_size = self._per_device(loader)
        self._train_batch_size = loader.batch_size
        return prepared

    def _prepare_to_evaluate(self, loader: Loader) -> PreparedLoader:
        tracker = tracker_of(loader)
        if tracker.options.endless:
            raise LoaderError("an evaluation on an endless loader would never end; leave `endless` out")
        if self.is_in_train and loader is self.train_dataset:
            raise LoaderError("an evaluation would move the training loader's cursor; give it its own loader")
        # Every sample is scored, unless the user asked to drop the tail. A batch's loss would include its
        # padding, so the tail is padded only if some process would otherwise take a step fewer.
        self._give_the_collator_to(loader)
        if not tracker.options.is_sharded:
            tracker.change_options(is_sharded=True)
        if not tracker.options.drop_last and not tracker.ready_cursor().layout.keeps_tail:
            tracker.change_options(drop_last=False, pad=False, global_batch_size=None)
        has_equal_steps = tracker.ready_cursor().layout.has_equal_steps(Place())
        return self._prepare_loader(loader, even_batches=not has_equal_steps)

    def _prepare_loader(self, loader: Loader, even_batches: bool | None = None) -> PreparedLoader:
        return PreparedLoader(self.accelerator, loader, self._without_unused_keys, even_batches)

    def _give_the_collator_to(self, loader: Any) -> None:
        """If the loader cannot take it, raise unless it is the default or an ordinary dataset needs it."""
        collator = self.data_collator
        own = getattr(loader, "collate_fn", None)
        if own is default_collate:
            loader.collate_fn = self._get_collator_with_removed_columns(collator)
            return
        if collator in (own, getattr(own, "data_collator", None)):
            return
        if collator is transformers.default_data_collator or type(collator) is DataCollatorWithPadding:
            return
        evaluations = (
            self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        )
        if all(isinstance(dataset, Loader | None) for dataset in (self.train_dataset, *evaluations)):
            raise LoaderError(
                "data_collator would never be called, because the batches of dataset "
                f"{tracker_of(loader).options.dataset!r} arrive already collated; remove it, and if the "
                "batches need it, make it the `collate_fn` of a `torch_dataset` in the server's config"
            )

    def _without_unused_keys(self, batch: Any) -> Any:
        if not self.args.remove_unused_columns or not isinstance(batch, Mapping):
            return batch
        self._set_signature_columns_if_needed()
        return {key: value for key, value in batch.items() if key in self._signature_columns}

    def _per_device(self, loader: Loader) -> int:
        """Return the batch size for each GPU, since one process may split its batch among several."""
        devices: int = max(1, self.args.n_gpu)
        if loader.batch_size % devices:
            raise LoaderError(f"this process uses {devices} GPUs; make batch_size a multiple of {devices}")
        return loader.batch_size // devices

    # Checkpoints. These two methods are overridden because Trainer passes them the checkpoint's folder, and
    # saves before that folder counts as complete.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self._trained.checkpoint and self.args.should_save:
            Path(output_dir, CURSOR_FILE).write_text(json.dumps(self._trained.checkpoint.to_dict()))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        self._trained.resumes_from = checkpoint


class _TrainedCursor(transformers.TrainerCallback):
    """Loads the cursor when a resumed run begins, and records it after each optimiser step."""

    def __init__(self) -> None:
        self.resumes_from: str | None = None
        self.checkpoint: Checkpoint | None = None

    def on_train_begin(self, *args: Any, train_dataloader: Any = None, **kwargs: Any) -> None:
        folder = self.resumes_from
        self.resumes_from = None
        self.checkpoint = None
        # If the checkpoint has no cursor, Trainer's own count of epochs and steps positions the loader.
        if folder and isinstance(train_dataloader, PreparedLoader) and Path(folder, CURSOR_FILE).exists():
            train_dataloader.resume_in_passes_of_fixed_length(_read_cursor(Path(folder, CURSOR_FILE)))
            self.checkpoint = tracker_of(train_dataloader.loader).checkpoint()

    def on_step_end(self, *args: Any, train_dataloader: Any = None, **kwargs: Any) -> None:
        if isinstance(train_dataloader, PreparedLoader):
            self.checkpoint = tracker_of(train_dataloader.loader).checkpoint()


def _get_prepared(
    get: Callable[..., Any], prepare: Callable[[Loader], Any], *args: Any, **kwargs: Any
) -> Any:
    found = get(*args, **kwargs)
    return prepare(found) if isinstance(found, Loader) else found


def _read_cursor(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except ValueError as error:
        raise CursorMismatch(
            f"{file} is damaged ({error}); delete it, and Trainer's count of steps places the loader"
        ) from None
