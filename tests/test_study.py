"""A chapter shows its stored runs first, and the reader's own, labelled, at the end."""

import shutil
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from cllib.book import figures
from cllib.book.study import Study, say
from cllib.errors import UsageError
from cllib.ideas import bundle
from cllib.runs import checks

ROOT = Path(__file__).parents[1]
CHAPTER = "fiber_bundle_theory"


@pytest.fixture
def page(project, monkeypatch):
    """The Markdown that has been shown, in a book with one chapter's stored runs."""
    shutil.copytree(ROOT / "results" / "patches", project.published.root / "patches")
    texts = []
    monkeypatch.setattr("cllib.book.study.display", lambda *_, **__: None)
    monkeypatch.setattr(
        "cllib.book.display.display", lambda data, raw: texts.append(data["text/markdown"])
    )
    return texts


def write_chapter(study):
    @study.figure("loss", "The loss.", "patches")
    def loss(runs):
        figure, ax = plt.subplots()
        ax.plot(runs["patches"]["loss"][0], label="seed 0")
        return figure

    @study.table("The steps.")
    def steps(runs):
        return ["Steps"], [[runs["patches"].experiment.steps]]

    @study.passage
    def sentence(runs):
        say(f"It took {runs['patches'].experiment.steps} steps.")


def test_stored_runs_come_first_whatever_the_reader_asks(page):
    study = Study(CHAPTER, seeds=2, parameters={"steps": 7})
    write_chapter(study)
    stored = "\n".join(page)
    assert "paper profile, 5 seeds, loaded from stored runs" in stored
    assert "| 600 |" in stored and "It took 600 steps" in stored and "Your own" not in stored

    page.clear()
    assert study.rerun()["patches"]["loss"].shape == (2, 7)
    figure, table, caption = page
    assert figure.startswith("**Your own run.**") and "2 seeds, trained now" in figure
    assert "| 7 |" in table and caption.startswith("**Your own run.**")
    for name, steps in (("loss", 600), ("loss.own", 7)):
        study.export(name, "loss.csv")
        assert len(pd.read_csv("loss.csv")) == steps


def test_the_plain_paper_profile_is_not_shown_twice(page):
    study = Study(CHAPTER, "paper")
    write_chapter(study)
    page.clear()
    assert study.rerun() == {} and len(page) == 1


def test_an_edit_to_the_equation_hides_the_stored_runs_but_not_the_readers(page, monkeypatch):
    monkeypatch.setattr(bundle, "encode", lambda x, gate, encoder: (encoder(x), 2 * x))
    checks.summarise_whole_run.cache_clear()
    try:
        study, open_figures = Study(CHAPTER, parameters={"steps": 7}), plt.get_fignums()
        write_chapter(study)
        assert len(page) == 3 and all("Not shown" in text and "stale" in text for text in page)
        assert plt.get_fignums() == open_figures
        study.rerun()
        assert page[3].startswith("**Your own run.** *The loss.*")
    finally:
        checks.summarise_whole_run.cache_clear()


def test_a_verdict_is_of_one_claim(page, project):
    shutil.copytree(ROOT / "results" / "spaced", project.published.root / "spaced")
    study = Study("spaced_repetition")
    study.verdict("C8")
    (text,) = page
    assert "C8" in text and "inconclusive" in text and "C9" not in text
    with pytest.raises(UsageError, match="C12"):
        study.verdict("C12")


def test_ten_tasks_have_ten_colours():
    assert len(set(figures.COLOURS)) == 10
