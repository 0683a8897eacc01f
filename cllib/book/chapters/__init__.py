"""Each chapter's runs and claims. No plotting and no files."""

from importlib import import_module
from typing import TYPE_CHECKING

from cllib.errors import unknown

if TYPE_CHECKING:
    from cllib.book.plans import Chapter

CHAPTERS = (
    "fiber_bundle_theory",
    "capacity",
    "sequential_tasks",
    "spaced_repetition",
    "reinforcement_learning",
    "cascade_bayes_proof",
    "permuted_mnist",
    "beyond_the_papers",
)
NOTEBOOKS = ("forgetting", *CHAPTERS, "guide")  # those two train in their cells, as a user would


def load_chapter(name: str) -> Chapter:
    if name not in CHAPTERS:
        raise unknown("chapter", name, CHAPTERS)
    return import_module(f"{__name__}.{name}").CHAPTER
