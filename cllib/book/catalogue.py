"""Experiments and methods by the names that the store knows them by."""

from collections.abc import Mapping

from cllib import baselines  # noqa: F401  (defines the methods)
from cllib.book.chapters import CHAPTERS, load_chapter
from cllib.book.chapters.more_data import SOURCES
from cllib.continual.method import Method
from cllib.continual.stream import Stream
from cllib.runs.experiment import Experiment


def _by_name[T: (Experiment, Method)](base: type[T]) -> dict[str, type[T]]:
    found = {base.name: base} if "name" in vars(base) else {}
    for kind in base.__subclasses__():
        if kind.__module__.startswith("cllib."):
            found |= _by_name(kind)
    return found


def rebuild(name: str, settings: Mapping[str, object]) -> Experiment:
    """The experiment that has this name and these settings."""
    for chapter in CHAPTERS:
        load_chapter(chapter)  # which defines its experiments
    values = dict(settings)
    stream, method = values.get("stream"), values.get("method")
    if isinstance(stream, dict) and isinstance(method, dict):
        method = dict(method)
        stream = dict(stream)
        stream["data"] = SOURCES.get(stream["data"], stream["data"])
        values["stream"] = Stream(**stream)
        values["method"] = _by_name(Method)[method.pop("name")](**method)
    return _by_name(Experiment)[name](**values)
