"""Training runs whose cursors are pinned. Add runs, but never change one."""

import json
from dataclasses import dataclass, field

import torch

from released.cases import ALL_CASES, HERE, config_of, read_json
from released.summaries import summarise

# Enough to cross the end of an epoch.
PASSES_AFTER_RESUME = 2
MAX_STEPS_IN_A_PASS = 6


@dataclass(frozen=True)
class Job:
    """One life of a trainer. It loads the cursor of the job before it, sets an epoch, skips, and trains."""

    case: str
    options: dict = field(default_factory=dict)
    epoch: int | None = None
    skip: int = 0
    steps: int = 0

    def loader(self, **options):
        return ALL_CASES[self.case].local_loader("local-index", **self.options, **options)

    def train(self, loader):
        if self.epoch is not None:
            loader.set_epoch(self.epoch)
        loader.skip(self.skip)
        ALL_CASES[self.case].take(loader, self.steps)


@dataclass(frozen=True)
class Run:
    name: str
    jobs: tuple[Job, ...]
    resumed_as: Job | None = None
    """By default, as the last job."""
    replayed_steps: tuple[int, ...] = ()

    def trained_loader(self):
        cursor = None
        for job in self.jobs:
            with job.loader() as loader:
                if cursor:
                    loader.load_state_dict(cursor)
                job.train(loader)
                cursor = loader.state_dict()
        return loader

    def fresh_loader(self):
        """Its seed is not the run's, because a loaded cursor's seed wins."""
        return self._resuming_job().loader(seed=999)

    def steps_after_resume(self, loader):
        case = ALL_CASES[self._resuming_job().case]
        return [case.take(loader, MAX_STEPS_IN_A_PASS) for _ in range(PASSES_AFTER_RESUME)]

    def replay_commands(self, cursor, folder):
        """The `batchserver replay` commands that save each of `replayed_steps` in `folder`."""
        cursor_file = folder / f"{self.name}.json"
        cursor_file.write_text(json.dumps(cursor))
        config_file = folder / f"{self.name}.yaml"
        config_file.write_text(json.dumps(config_of([ALL_CASES[self.jobs[-1].case]], "local-index")))
        words = ["replay", "--config", config_file, "--cursor", cursor_file, "--rank", 1]
        return [
            [*words, "--step", step, "--output", self._replay_file(step, folder)]
            for step in self.replayed_steps
        ]

    def replayed_batches(self, folder):
        return [summarise(torch.load(self._replay_file(step, folder))) for step in self.replayed_steps]

    @property
    def pin_file(self):
        return HERE / "stored" / "cursors" / f"{self.name}.json"

    def expected(self):
        return read_json(self.pin_file)

    def _resuming_job(self):
        return self.resumed_as or self.jobs[-1]

    def _replay_file(self, step, folder):
        return folder / f"{self.name}-{step}.pt"


_THREE_RANKS = {"batch_size": 2, "world_size": 3}
_ONE_STEP = Job("text_image", epoch=3, steps=1)

_RUNS = (
    Run("before_the_first_step", (Job("text_image"),)),
    Run("plain", (_ONE_STEP,), replayed_steps=(0,)),
    Run("on_other_ranks", (_ONE_STEP,), resumed_as=Job("text_image", _THREE_RANKS)),
    Run("finished_epoch", (Job("text_image", epoch=3, steps=3),)),
    Run("unshuffled", (Job("order_unshuffled", steps=1),), replayed_steps=(0,)),
    Run("block_order", (Job("order_block", epoch=1, steps=2),)),
    Run("samples_per_epoch", (Job("order_samples_per_epoch", epoch=2, steps=1),)),
    Run("endless", (Job("text_image", {"endless": True}, steps=4),)),
    Run("within_an_accumulation", (Job("text_image", {"batch_size": 2, "global_batch_size": 8}, steps=3),)),
    Run("bucketed", (Job("sdxl_aspect_buckets", epoch=3, steps=1),), replayed_steps=(0,)),
    Run("torch_dataset", (Job("torch_dataset", epoch=1, steps=2),)),
    Run("mixture", (Job("mixture", epoch=1, steps=7),), replayed_steps=(5,)),
    Run("mixture_with_buckets", (Job("mixture_with_buckets", epoch=1, steps=2),)),
    Run("source_joins_a_mixture", (_ONE_STEP,), resumed_as=Job("mixture")),
    Run(
        "mixture_reweighted_twice",
        (Job("mixture", steps=3), Job("mixture_reweighted", steps=2)),
        resumed_as=Job("mixture"),
        replayed_steps=(4,),
    ),
    Run(
        "history",
        (
            _ONE_STEP,
            Job("text_image", _THREE_RANKS, steps=2),
            Job("text_image", {"batch_size": 3}, epoch=8, skip=1, steps=1),
        ),
        replayed_steps=(0, 1, 2, 4),
    ),
    # Recorded with release 0.2.0
    Run("recipe", (Job("recipe_on_a_folder", epoch=2, steps=1),), replayed_steps=(0,)),
    Run("recipe_on_a_table", (Job("recipe_on_a_table", steps=1),)),
    Run("recipe_on_parquet", (Job("recipe_on_parquet", epoch=1, steps=1),)),
    Run("recipe_on_videos", (Job("recipe_on_videos", steps=1),)),
    Run("packs", (Job("recipe_in_packs", epoch=1, steps=2),), replayed_steps=(1,)),
    Run("mixture_in_buckets", (Job("recipe_on_a_mixture", steps=5),), replayed_steps=(3,)),
    Run("turned_images_in_buckets", (Job("sdxl_aspect_buckets", epoch=1, steps=1),)),
    Run("kept_tail", (Job("recipe_with_a_kept_tail", {"batch_size": 7}, steps=2),), replayed_steps=(1,)),
    Run("named_validation", (Job("validation", epoch=1, steps=1),)),
    *(Run(name, (Job(name, steps=1),)) for name, case in ALL_CASES.items() if case.misread),
    # New in 0.3.0
    Run("mixture_with_shuffled_turns", (Job("mixture_with_shuffled_turns", epoch=1, steps=5),)),
    Run("weighted", (Job("order_weighted", epoch=1, steps=1),)),
    Run("balanced_and_repeated", (Job("order_balanced_and_repeated", epoch=1, steps=1),)),
)
ALL_RUNS = {run.name: run for run in _RUNS}
RUNS = {name: run for name, run in ALL_RUNS.items() if not ALL_CASES[run.jobs[-1].case].misread}
