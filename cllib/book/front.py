"""What the front page and the README show of the stored runs."""

import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure

from cllib.book import figures, tables
from cllib.book.chapters import kappel_claims, load_chapter
from cllib.book.chapters.capacity import FLOOR
from cllib.book.project import Project
from cllib.book.scorecard import Entry, scorecard
from cllib.errors import UsageError
from cllib.runs.results import Result

_STYLE: dict[Any, Any] = figures.STYLE | {"legend.fontsize": 9}
_METHODS: dict[str, dict[str, Any]] = {
    "plain": {"label": "plain SGD", "color": figures.RED},
    "penalty": {"label": "cascade", "color": figures.SKY, "linewidth": 3.5},
    "none": {"label": "decay alone", "color": figures.GREY, "linestyle": "--"},
}
_REPORTED = {2: 80, 4: 40}  # the paper's accuracy on task A with a cascade, after so many tasks
_COLOURS = figures.BLUE, figures.RED, figures.ORANGE, "#999999"  # of each verdict
_MARKS = {"yes": "\n✓", "no": "\n✗", "unclear": "\n?", None: ""}


def _png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png", metadata={"Software": None})
    return buffer.getvalue()


def _stored(project: Project, chapter: str, name: str) -> Result:
    run = load_chapter(chapter).plan("paper")[name]
    if not (result := project.published_result(run) or project.stores().result(run)):
        raise UsageError(
            f"the front page shows the run {name}, which is missing or stale; "
            f"first: cllib train {chapter} --profile paper"
        )
    return result


@mpl.rc_context(_STYLE)
def _memorising(runs: Mapping[tuple[str, str], Result]) -> bytes:
    figure = Figure(figsize=(3.7, 3), dpi=200)
    ax = figure.subplots()
    for (rate, model), run in runs.items():
        style = figures.MODELS[model] | {"linestyle": "--" if rate == "tuned rate" else "-"}
        style["label"] += f", {rate}"
        figures.band(ax, run["epoch"][0], np.maximum(run["loss"], FLOOR), extremes=True, **style)
    ax.set(title="Cao: memorising random pairs", xlabel="epoch", ylabel="loss", yscale="log")
    figures.legend_below(figure, ax, columns=2)
    return _png(figure)


@mpl.rc_context(_STYLE)
def _task_a(runs: Mapping[str, Result]) -> bytes:
    figure = Figure(figsize=(3.7, 3), dpi=200)
    ax = figure.subplots()
    for method, run in runs.items():
        curves = kappel_claims.curves(run)[..., 0]
        tasks_learned = np.linspace(0, 4, curves.shape[1] + 1)[1:]
        figures.band(ax, tasks_learned, curves, **_METHODS[method])
    tasks, accuracies = zip(*_REPORTED.items(), strict=True)
    ax.plot(tasks, accuracies, "k*", markersize=11, clip_on=False, label="paper's cascade")
    ax.set(title="Kappel: keeping task A", xlabel="task being learned", ylabel="accuracy on A, %")
    ax.set(xlim=(0, 4), ylim=(0, 102))
    ax.set_xticks(range(5), [])
    ax.set_xticks(np.arange(4) + 0.5, "ABCD", minor=True)
    ax.tick_params("x", which="minor", length=0)
    figures.legend_below(figure, ax, columns=2)
    return _png(figure)


def result(project: Project) -> dict[str, bytes]:
    """Files by name: one experiment of each paper beside its control, and the caption."""
    kappel = {name: _stored(project, "permuted_mnist", f"mlp.four.{name}") for name in _METHODS}
    cao = {
        (rate, model): _stored(project, "capacity", f"{prefix}.{model}")
        for rate, prefix in (("paper's rate", "curve"), ("tuned rate", "tuned.curve"))
        for model in ("bundle", "mlp")
    }
    kept = {name: f"{kappel_claims.a_after_b(run).mean():.0f}%" for name, run in kappel.items()}
    caption = (
        "*Each paper's effect is real, and so is a plainer cause. The Bundle memorises better only "
        f"at the paper's learning rate. After task B the cascade keeps {kept['penalty']} on "
        f"task A, against {kept['plain']} for plain SGD; but the learning-rate decay that "
        f"comes with it keeps {kept['none']} alone.*"
    )
    return {
        "result-cao.png": _memorising(cao),
        "result-kappel.png": _task_a(kappel),
        "result.generated": caption.encode(),
    }


def _by_verdict(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    groups = {word: [e for e in entries if e["verdict"] == word] for word in tables.VERDICTS}
    return {word: group for word, group in groups.items() if group}


def _reason(entry: Entry) -> str:
    holds_up = f"**Holds up: {entry['holds_up']}.** " if entry["holds_up"] else ""
    return holds_up + entry["why"]


def tiles(entries: Sequence[Entry]) -> str:
    """A list of links for each verdict, which the style sheet lays out as tiles."""
    parts = []
    for verdict, group in _by_verdict(entries).items():
        links = "\n".join(f"- {tables.claim_link(entry)} {_reason(entry)}" for entry in group)
        parts.append(f"### {verdict.capitalize()}")
        parts.append(f":::{{div}} tiles {verdict.replace(' ', '-')}\n{links}\n:::")
    return "\n\n".join(parts)


@mpl.rc_context(figures.STYLE)
def _tiles_picture(entries: Sequence[Entry]) -> bytes:
    groups = _by_verdict(entries)
    size = min(8.5, 125 / max(map(len, groups.values())))
    look = {"color": "white", "ha": "center", "va": "center", "size": size, "weight": "bold"}
    figure = Figure(figsize=(7.5, 0.7 + 0.52 * len(groups)), dpi=140)
    ax = figure.subplots()
    for row, (verdict, group) in enumerate(groups.items()):
        ax.barh(row, 0.92, 0.8, range(len(group)), color=_COLOURS[tables.VERDICTS.index(verdict)])
        for column, entry in enumerate(group):
            ax.text(column + 0.46, row, entry["id"] + _MARKS[entry["holds_up"]], look)
    ax.set_yticks(range(len(groups)), [f"{word} ({len(group)})" for word, group in groups.items()])
    ax.set(xticks=[], title="The claims of Cao 2019 (C) and Kappel et al. 2021 (K)")
    ax.set_xlabel("Against a control tuned as hard:  ✓ holds up   ✗ does not   ? unclear")
    ax.invert_yaxis()
    ax.tick_params(left=False)
    ax.spines[:].set_visible(False)
    return _png(figure)


def update_readme(project: Project) -> None:
    """Bring the README's tally and picture up to date with the stored runs."""
    readme, entries = project.root / "README.md", scorecard(project)
    (project.root / "book" / "scorecard.png").write_bytes(_tiles_picture(entries))
    if readme.exists():
        text = re.sub(r"Of the \d+ claims: .*", tables.tally(entries), readme.read_text("utf-8"))
        readme.write_text(text, "utf-8")
