"""Prompts made from a file of templates and a record's comma-separated tags."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

from batchserver.core.draws import Visit
from batchserver.core.errors import ConfigError
from batchserver.core.text import text_lines
from batchserver.storage.named_files import read_named_file


@dataclass(frozen=True)
class Prompts:
    template_file: str
    placeholder_token: str
    shuffle_tags: bool
    tag_drop_out: float

    @cached_property
    def _templates(self) -> list[str]:
        data = read_named_file(self.template_file, "template_file", None)
        templates = [line.strip() for line in text_lines(data, self.template_file) if line.strip()]
        if not templates:
            raise ConfigError(f"{self.template_file} is empty; add a line such as `a photo of [name]`")
        return templates

    @cached_property
    def use_captions(self) -> bool:
        return any("[filewords]" in template for template in self._templates)

    @property
    def are_fixed(self) -> bool:
        """Whether a record has the same prompt at every visit."""
        return not (self.shuffle_tags or self.tag_drop_out)

    def open(self) -> None:
        _ = self._templates

    def templates_digest(self) -> str:
        return hashlib.sha256("\n".join(self._templates).encode()).hexdigest()[:32]

    def draw(self, caption: str, visit: Visit) -> str:
        draws = visit.record_draws("prompt") if self.are_fixed else visit.draws("prompt")
        template = self._templates[draws.below(len(self._templates))]
        tags = [tag for tag in caption.split(",") if not draws.chance(self.tag_drop_out)]
        if self.shuffle_tags:
            tags = draws.shuffled(tags)
        return template.replace("[name]", self.placeholder_token).replace("[filewords]", ",".join(tags))
