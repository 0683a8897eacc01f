"""Run the benchmark. With no kinds named, on a CPU, it rewrites the book's tables."""

import argparse
import platform
import re
from pathlib import Path

import torch
from threadpoolctl import threadpool_limits

from benchmarks import against_peers, against_plain, scaling
from benchmarks.timing import multiply_add
from cllib.book.tables import markdown
from cllib.training.devices import describe

HEADER = "Work", "Baseline", "cllib", "Baseline's", "Ratio", "Target", "Share of limit"


def amount(value, unit):
    if unit == "s" and value < 1:
        value, unit = value * 1e3, "ms"
    return f"{value:.3g} {unit}" if value < 1000 else f"{value:,.0f} {unit}"


def cells(row):
    ratio = row.theirs / row.ours
    target = (
        f"{row.target}x: {'met' if ratio >= row.target else '**missed**'}" if row.target else ""
    )
    share = f"{row.limit / row.ours:.0%}" if row.limit else ""
    times = amount(row.ours, row.unit), amount(row.theirs, row.unit)
    return row.work, row.baseline, *times, f"{ratio:.1f}x", target, share


def processor():
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.processor()


def main():
    kinds = {kind.__name__: kind for kind in (*against_peers.ALL, *against_plain.ALL)}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*kinds, "scaling"])
    parser.add_argument("--device", default="cpu", help="for cllib's training loops only")
    options = parser.parse_args()
    chosen = options.only or [*kinds, "scaling"]
    torch.set_num_threads(1)
    threadpool_limits(1)
    torch.manual_seed(0)
    machine = (
        f"One thread of an {processor()} ({describe(torch.device('cpu'))}) that reaches "
        f"{2e-9 / multiply_add():.0f} GFLOP/s, with PyTorch {torch.__version__}."
    )
    rows = (row for name in kinds if name in chosen for row in kinds[name](options.device))
    table = shown(map(cells, rows))
    growth = shown(scaling.rows()) if "scaling" in chosen else []
    if not options.only and options.device == "cpu":
        book = Path(__file__).parents[1] / "book"
        (book / "speed.table").write_text(f"{machine}\n\n{markdown(HEADER, table)}\n", "utf-8")
        (book / "scaling.table").write_text(f"{markdown(scaling.HEADER, growth)}\n", "utf-8")


def shown(rows):
    """Print each row as it is measured."""
    table = []
    for row in rows:
        print(" | ".join(row), flush=True)
        table.append(row)
    return table


main()
