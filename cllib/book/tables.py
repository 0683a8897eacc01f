"""Numbers and verdicts as Markdown or plain text."""

import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from cllib.book.claims import HOLDS_UP, INCONCLUSIVE, REFUTED, REPRODUCED
from cllib.book.scorecard import NOT_RUN, Entry, Statistic, headline
from cllib.runs.results import Result
from cllib.training.metrics import mean_interval

VERDICTS = REPRODUCED, REFUTED, INCONCLUSIVE, NOT_RUN


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(
        "| " + " | ".join(str(c).replace("|", r"\|") for c in line) + " |" for line in lines
    )


def spread(values: np.ndarray, digits: str = ".3g") -> str:
    """The mean over seeds and half its 95% interval, or how many seeds diverged."""
    if lost := int((~np.isfinite(values)).sum()):
        return f"{lost} of {len(values)} seeds diverged"
    mean, _, high = mean_interval(values)
    return f"{mean:{digits}}" + (f" ± {high - mean:{digits}}" if len(values) > 1 else "")


def _number(value: float) -> str:
    return f"{value:.3g}" if abs(value) < 999 else f"{value:,.0f}"


def estimate(measure: Statistic) -> str:
    if measure["estimate"] is None:
        return f"{measure['diverged']} of {measure['seeds']} seeds diverged"
    low, high = measure["interval"]
    if not measure["seeds"] and abs(measure["estimate"]) < 1e-10:
        return "0, up to rounding"
    if low is None or high is None or low == high:
        return _number(measure["estimate"])
    return f"{_number(measure['estimate'])} [{_number(low)}, {_number(high)}]"


def _claimed(measure: Statistic) -> str:
    if measure["claimed"] is None:
        return ""
    low, high = measure["claimed"]
    if low is not None and high is not None:
        return f"{low:.3g} to {high:.3g}"
    return f"above {low:.3g}" if high is None else f"below {high:.3g}"


def anchor(claim: str) -> str:
    """Where links to a claim lead. Every notebook viewer shows it as nothing."""
    return f'<a id="claim-{claim}"></a>'


def with_claim_targets(text: str) -> str:
    """For the site: each verdict in a box, which `claim_link` and the search lead to."""
    verdict = re.compile(anchor(r"(\w+)") + r"(.*?)(?=<a id=|\Z)", re.DOTALL)
    return verdict.sub(r"```{claim} \1\n```\n:::{div} verdict\2\n:::\n", text)


def _place(entry: Entry) -> str:
    """Where the paper makes the claim. A bare number is a figure's."""
    return re.sub(r"^(\w+) (?=\d)", r"\1 Fig. ", entry["figure"])


def _scale(entry: Entry) -> str:
    seeds = max((m["seeds"] for m in entry["measures"] if m["claimed"]), default=0)
    return f"Scale: {entry['scale']}" + (f"; {seeds} seeds." if seeds else ".")


def _measures_table(measures: Sequence[Statistic], answers: Mapping[str, str]) -> str:
    columns = {
        "Statistic": [m["statistic"] for m in measures],
        "Ours [95% interval]": [estimate(m) for m in measures],
        "The paper's": [m["paper"] or "" for m in measures],
        "Claimed range": [_claimed(m) for m in measures],
        "Answer": [answers.get(m["verdict"], m["verdict"]) for m in measures],
    }
    filled = {header: cells for header, cells in columns.items() if any(cells)}
    return markdown(list(filled), zip(*filled.values(), strict=True))


def answers(entry: Entry) -> str:
    """The verdict, and whether it holds up if anything is compared."""
    return entry["verdict"] + (f"; holds up: {entry['holds_up']}" if entry["holds_up"] else "")


def verdict_section(entry: Entry) -> str:
    """One claim, with every measure and control behind its two answers."""
    statement = f"**{entry['id']}: {answers(entry)}.** {entry['claim']} ({entry['figure']})"
    parts = [anchor(entry["id"]), statement, entry["why"]]
    if entry["measures"]:
        parts += [f"*{_scale(entry)}*", _measures_table(entry["measures"], {})]
    if entry["control"]:
        parts += ["*Against its control:*", _measures_table(entry["control"], HOLDS_UP)]
    if entry["revised"]:
        parts.append(f"*This rule was changed after its first runs. {entry['revised']}*")
    return "\n\n".join(parts)


def tally(entries: Sequence[Entry]) -> str:
    counts = Counter(entry["verdict"] for entry in entries)
    found = ", ".join(f"{counts[verdict]} {verdict}" for verdict in VERDICTS if counts[verdict])
    controlled = Counter(entry["holds_up"] for entry in entries if entry["holds_up"])
    return (
        f"Of the {len(entries)} claims: {found}. Of the {controlled.total()} that compare, the "
        f"advantage holds up in {controlled['yes']}, goes in {controlled['no']}, and is unclear in "
        f"{controlled['unclear']}."
    )


def _evidence(entry: Entry, strong: str = "") -> list[str]:
    """Sentences: why, the headline, every statistic that the paper has a value for, the scale."""
    first = headline(entry["measures"], entry["verdict"])
    if first is None:
        return [entry["why"]]
    sentences = [entry["why"]]
    for measure in [first, *(m for m in entry["measures"] if m["paper"] and m is not first)]:
        ours = f"{measure['statistic']}: {strong}{estimate(measure)}{strong}"
        paper = f" The paper's: {measure['paper']}." if measure["paper"] else ""
        claimed = f" Claimed range: {_claimed(measure)}." if measure["claimed"] else ""
        sentences.append(f"{ours[0].upper()}{ours[1:]}.{paper}{claimed}")
    changed = " The rule was changed after its first runs." if entry["revised"] else ""
    return [*sentences, _scale(entry) + changed]


def claim_link(entry: Entry) -> str:
    """For the site's own pages."""
    return f"{{claim}}`{entry['id']}. {entry['claim']} <{entry['id']}>`"


def scorecard_markdown(entries: Sequence[Entry]) -> str:
    rows = [
        (
            f"{claim_link(entry)} ({_place(entry)})",
            f"**{entry['verdict']}**",
            f"**{entry['holds_up']}**" if entry["holds_up"] else "",
            "<br>".join(_evidence(entry, strong="**")),
        )
        for entry in entries
    ]
    return markdown(("Claim", "Verdict", "Holds up", "Why, and the evidence [95% interval]"), rows)


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 1 else f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


def headlines(results: Mapping[str, Result]) -> str:
    """A line for each run: its main number, as the mean and half the 95% interval."""
    width = max(map(len, results), default=0)
    lines = []
    for name, result in results.items():
        label, values = result.experiment.headline(result)
        seeds = f"{len(values)} seed{'s' * (len(values) > 1)}"
        lines.append(f"{name:{width}}  {label}: {spread(values, '.4g')} ({seeds})")
    return "\n".join(lines)


def scorecard_text(entries: Sequence[Entry]) -> str:
    lines = []
    for entry in entries:
        texts = [f"{entry['id']:4} {entry['verdict']:15} {entry['claim']} ({_place(entry)})"]
        if entry["holds_up"]:
            texts.append(" " * 21 + f"Holds up against its control: {entry['holds_up']}.")
        texts += [" " * 21 + sentence for sentence in _evidence(entry)]
        lines += [textwrap.fill(text, 100, subsequent_indent=" " * 21) for text in texts]
    return "\n".join([*lines, "", tally(entries)])
