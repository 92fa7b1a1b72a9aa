"""NeMo's names for the image and the text of a batch."""

from pydantic import Field, model_validator

from batchserver.pipelines.base import Pipeline


class StageKeys(Pipeline):
    first_stage_key: str = Field(default="images", min_length=1)
    cond_stage_key: str = Field(default="captions", min_length=1)

    @model_validator(mode="after")
    def _check_stage_keys(self) -> "StageKeys":
        if self.first_stage_key == self.cond_stage_key:
            raise ValueError(
                f"first_stage_key and cond_stage_key are both {self.cond_stage_key!r}; rename one"
            )
        return self
