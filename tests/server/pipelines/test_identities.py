"""What subclasses inherit of a pipeline's identities. The built-in ones are pinned in tests/released."""

from typing import ClassVar

from batchserver import Needs, Pipeline, selects_by
from batchserver.pipelines.papers.nemo.sdxl import Sdxl
from support.pipeline_checks import pipeline


class Wide(Pipeline):
    least: int = 0
    scratch: str = ""
    size: int = 1

    compared_by: ClassVar = {"scratch": lambda self: None}

    @selects_by(lambda self: {"least": self.least})
    def accept(self, metadata):
        return metadata["width"] >= self.least


class Named(Wide):
    scratch: str = "/tmp"
    name: str = ""

    compared_by: ClassVar = {"name": lambda self: self.name.lower()}


class Bucketing(Wide):
    def bucket(self, metadata):
        return (self.size,)


def test_stand_ins_add_up_and_outlive_a_new_default():
    assert Named(scratch="/a", name="Cat", size=2).identity() == {"name": "cat", "size": 2}


def test_a_subclass_shares_the_index_until_it_selects_by_itself():
    assert Named(least=3, size=2).selection_identity() == {"least": 3}
    expected = {"pipeline": "Bucketing", "revision": 1, "least": 3, "size": 2}
    assert Bucketing(least=3, size=2).selection_identity() == expected


def test_where_a_subclass_is_defined_makes_no_difference():
    def accept(self, metadata):
        return self.true_original_size

    accept.__module__ = "batchserver.elsewhere"
    inside = type("Inside", (Sdxl,), {"accept": accept, "__module__": "batchserver.elsewhere"})
    expected = {"pipeline": "Inside", "revision": 1, "true_original_size": True}
    released = {"exif_transpose": False, "background": None, "color_profile": "ignore"}
    assert inside(true_original_size=True, **released).selection_identity() == expected


def test_the_kinds_of_needs_that_are_stored():
    class Own(Needs):
        pass

    assert Needs().kind == "Needs"
    assert pipeline("pretokenized").needs().kind == "_LineOrSampleNeeds"
    assert Own().kind == "test_the_kinds_of_needs_that_are_stored.<locals>.Own"
