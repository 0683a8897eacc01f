"""Faults that switch off part of a method. Each must turn `cllib verify`, so `make test`, red."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BASELINES, CHAPTERS = "continual/baselines", "book/chapters"

# The chapter that must notice, the file, a line's text and what it becomes.
FAULTS = {
    "EWC and SI never consolidate": (
        "beyond_the_papers",
        "continual/method.py",
        "end_task(*feed.recall(visit))",
        "pass",
    ),
    "the rivals' schedule stays at c(0)": (
        "beyond_the_papers",
        f"{BASELINES}/sgd.py",
        "t = step // (self.period or self.layout_.epoch_steps)",
        "t = 0 if self.period else step // self.layout_.epoch_steps",
    ),
    "Eq. 14 never steps": (
        "permuted_mnist",
        "ideas/cascade.py",
        "return before if epoch < switch else after",
        "return before",
    ),
    "DDPG ignores its buffer size": (
        "reinforcement_learning",
        f"{CHAPTERS}/control.py",
        "min(self.buffer, self.episodes * self.horizon)",
        "self.episodes * self.horizon",
    ),
    "Eq. 1 has a tenth of its tanh": (
        "fiber_bundle_theory",
        "ideas/bundle.py",
        "w = torch.tanh(weight_head(latent)) if",
        "w = 0.1 * torch.tanh(weight_head(latent)) if",
    ),
    "the shuffles repeat after a block of epochs": (
        "capacity",
        f"{CHAPTERS}/memorise.py",
        "shuffles(epoch // BLOCK)",
        "shuffles(0)",
    ),
    "the rate never decays between passes": (
        "sequential_tasks",
        f"{CHAPTERS}/ten_tasks.py",
        "self.decay ** (visit // self.tasks)",
        "1",
    ),
    "the decay trains on data, not on noise": (
        "spaced_repetition",
        f"{CHAPTERS}/recall.py",
        "step(on_noise=True)",
        "step(on_noise=False)",
    ),
    "Q-learning never stops exploring": (
        "reinforcement_learning",
        "continual/agents/algorithms.py",
        "self.epsilon_decay**episode",
        "1.0",
    ),
    "the hidden level always has noise": (
        "cascade_bayes_proof",
        f"{CHAPTERS}/cascade_bayes_proof.py",
        '[self.noise == "both"]',
        "[1.0]",
    ),
    "Eq. 13 has no penalty": (
        "permuted_mnist",
        f"{BASELINES}/sgd.py",
        'if self.pull == "direct":',
        "if True:",
    ),
    "later tasks share a permutation": (
        "permuted_mnist",
        "continual/feed.py",
        '"pixels", task)',
        '"pixels", 1)',
    ),
    "a full reservoir takes no more rows": (
        "beyond_the_papers",
        f"{BASELINES}/reservoir.py",
        "arrivals, random.integers(arrivals + 1))",
        "arrivals, size)",
    ),
    "rotated tasks turn half as far": (
        "beyond_the_papers",
        "continual/feed.py",
        "math.pi * task / self.stream.tasks",
        "math.pi * task / self.stream.tasks / 2",
    ),
    "merged charts forget the gap between them": (
        "beyond_the_papers",
        "learner/charts.py",
        'between = math.sqrt(first["count"] * share) * gap',
        "between = 0 * gap",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_makes_stored_runs_stale(fault, project):
    chapter, file, right, wrong = FAULTS[fault]
    shutil.copytree(ROOT / "cllib", "cllib", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "results", "results")
    source = Path("cllib", file)
    text = source.read_text("utf-8")
    assert text.count(right) == 1, "the code has moved on: plant this fault anew"
    source.write_text(text.replace(right, wrong), "utf-8")

    verify = f"from cllib.book.cli import main; main(['verify', '{chapter}', '--no-openings'])"
    no_mnist = os.environ | {"CLLIB_DATA": "nothing", "PYTHONPATH": str(project.root)}
    command = [sys.executable, "-c", verify]
    with subprocess.Popen(command, env=no_mnist, stdout=subprocess.PIPE, text=True) as process:
        first_line = process.stdout.readline()
        process.kill()
    assert first_line.startswith(f"stale: {chapter} ")
