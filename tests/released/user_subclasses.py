"""Users' subclasses of built-in pipelines. Their names are inside pinned keys."""

from batchserver import LocalLoader, Pipeline


def built_in(pipeline_type, class_name):
    """A built-in pipeline's class. Its module is not public, so it is found among `Pipeline`'s subclasses."""
    # Reading a config imports the pipelines that it names.
    LocalLoader({"datasets": {"train": {"pipeline": {"type": pipeline_type}}}}, batch_size=1).close()
    classes = [Pipeline]
    for candidate in classes:
        if candidate.__name__ == class_name:
            return candidate
        classes.extend(candidate.__subclasses__())
    raise LookupError(f"no pipeline class is called {class_name}")


Sdxl = built_in("sdxl", "Sdxl")


class Shouting(Sdxl):
    """It selects as `sdxl` does, so it shares that index."""

    def sample(self, prepared, visit):
        sample = super().sample(prepared, visit)
        return {**sample, "caption": sample["caption"].upper()}


class EvenKeys(Sdxl):
    """It selects by itself, so all its settings are in its index's key."""

    def accept(self, metadata):
        return int(metadata["key"]) % 2 == 0 and super().accept(metadata)
