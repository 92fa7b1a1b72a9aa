"""Runs the examples of docs/guides/dataloader.md, and resumes their loaders on configs from `init`."""

import importlib
import json
import re
import shlex
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from batchclient import LoaderError, huggingface
from batchserver import LocalLoader, cli
from support.images import write_image_folder
from support.pipeline_checks import same
from support.tiny_models import write_tokenizer

PAGE = Path(__file__).parents[2] / "docs/guides/dataloader.md"
TEMPLATE = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }} {% endfor %}{% endfor %}"
)


def write_processor(folder):
    from transformers import AutoTokenizer, CLIPImageProcessor, LlavaProcessor

    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(folder, max_length=None))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    images = CLIPImageProcessor(size={"shortest_edge": 16}, crop_size=16)
    LlavaProcessor(images, tokenizer, patch_size=8, chat_template=TEMPLATE).save_pretrained(folder)
    return folder


def test_the_examples_run_and_resume_exactly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    files = sorted(map(str, write_image_folder(tmp_path / "images", 2, 6).glob("*/*")))
    boxes = [{"image": file, "boxes": [[5, 8, 60, 70], [40, 9, 90, 50]], "labels": [1, 2]} for file in files]
    parts = [[{"type": "image"}, {"type": "text", "text": "a cat " * number**2}] for number in range(12)]
    chats = [
        {"image": file, "messages": [{"role": "user", "content": content}]}
        for file, content in zip(files, parts, strict=True)
    ]
    for variable, rows in (("ANNOTATIONS", boxes), ("CHATS", chats)):
        Path(variable).write_text(json.dumps(rows))
        monkeypatch.setenv(variable, variable)
    monkeypatch.setenv("IMAGENET_ROOT", "images")
    monkeypatch.setenv("MODEL", str(write_processor(tmp_path / "processor")))

    namespace = {}
    for language, text in re.findall(r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL):
        if file := re.match(r"# (\w+\.py)\n", text):
            Path(file[1]).write_text(text)
            importlib.invalidate_caches()
        elif language == "python":
            exec(text, namespace)
        elif language == "sh":
            assert [cli.main(shlex.split(line)[1:]) for line in text.splitlines()] == [0, 0]

    for module in ("my_boxes", "my_chats"):
        local = LocalLoader(namespace[module].data_loader(), seed=3)
        local.set_epoch(2)
        batches, states = zip(*((batch, local.state_dict()) for batch in local), strict=True)
        assert cli.main(["init", f"{module}:data_loader", "--output", f"{module}.yaml"]) == 0
        resumed = LocalLoader(f"{module}.yaml", batch_size=local.batch_size)
        resumed.load_state_dict(states[1])
        assert len(batches) > 3 and same(list(resumed), list(batches[2:]))
    sizes = [len(batch.input_ids) for batch in batches]
    assert sum(sizes) == 12 and len(set(sizes)) > 1


class Mean(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.seen = []

    def forward(self, labels):
        self.seen += labels.tolist()
        return {"loss": (self.weight - labels).square().mean()}


def test_trainer_gives_its_collator_to_a_loader_that_has_none(tmp_path):
    from accelerate.state import AcceleratorState
    from transformers import TrainingArguments

    def collate(rows):
        return {"labels": torch.tensor([10.0 * row["labels"] for row in rows])}

    def trained(train):
        settings = TrainingArguments(
            tmp_path, num_train_epochs=1, use_cpu=True, report_to=[], save_strategy="no"
        )
        validation = LocalLoader(DataLoader(rows[:3], 2, collate_fn=collate))
        trainer = huggingface.Trainer(Mean(), settings, collate, train, validation)
        trainer.train()
        trainer.evaluate()
        return trainer.model.seen

    rows = [{"labels": number, "unused": object()} for number in range(5)]
    try:
        assert trained(LocalLoader(rows, batch_size=2)) == [0, 10, 20, 30, 40, 0, 10, 20]
        with pytest.raises(LoaderError, match="data_collator would never be called"):
            trained(LocalLoader(rows, batch_size=2, collate_fn=list))
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
