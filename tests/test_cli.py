import json
import os
import shutil
from pathlib import Path

import jupytext
import nbformat
import numpy as np
import pytest

from cllib import source
from cllib.book import notebooks, study
from cllib.book.cli import main
from cllib.errors import UsageError
from cllib.runs import schedule
from cllib.training.datasets import load_images

ROOT = Path(__file__).parents[1]
CHAPTER = "fiber_bundle_theory"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("run capacty", "Did you mean capacity?"),
        ("run capacity -p epoch 3", "Did you mean epochs?"),
        ("run capacity -p model mlp", "model tells"),
        ("run capacity -p lr 0.01", "curve.mlp and tuned.curve.mlp one run"),
        ("run permuted_mnist -p depth 3", "compares them by depth"),
        ("run reinforcement_learning -p buffer 500", "compares them by buffer"),
        ("run beyond_the_papers --profile search -p lr 0.1", "compares them by lr"),
        ("run capacity -p nowhere.lr 1", "no run whose name starts"),
        ("run capacity --publish", "never published"),
        ("run capacity -p epochs 0", "invalid value '0' for epochs"),
        ("run capacity -p lr nan", "invalid value 'nan' for lr"),
        ("run capacity --profile huge", "quick, paper"),
        ("run capacity --seeds 0", "at least 1"),
        ("run capacity --jobs 0", "at least 1"),
        ("run capacity --device cuda:99", "not available"),
        ("run capacity --device abacus", "not available"),
        ("run permuted_mnist -p coupling 3", "unstable"),
        ("run permuted_mnist -p dataset cifar", "unknown dataset"),
        ("run permuted_mnist -p dataset none.npz", "cannot read none.npz"),
        ("run reinforcement_learning -p lander.env Pendulum-v1", "discrete"),
        ("train capacity --only nothing", "no run's name"),
        ("book", "first: cllib run"),
        ("init .", "not an empty folder"),
    ],
)
def test_bad_input_gets_one_message(project, capsys, command, message):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_outside_a_book(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["claims"]) == 1
    assert "cllib init" in capsys.readouterr().err


def test_a_new_folder_runs_and_a_failure_changes_nothing(tmp_path, monkeypatch, capsys):
    assert main(["init", str(tmp_path / "my book")]) == 0
    monkeypatch.chdir(tmp_path / "my book")
    assert main(["run", CHAPTER, "--seeds", "2", "-p", "steps", "7"]) == 0
    built, committed = (Path(p, f"{CHAPTER}.ipynb") for p in ("_build/notebooks", "notebooks"))
    text = nbformat.writes(nbformat.read(built, 4))
    assert "2 seeds, trained now" in text and "-p steps 7" in text
    assert "Your own settings:** ` steps = 7 `" in text

    before = built.read_bytes(), committed.read_bytes()
    with open(committed.with_suffix(".py"), "a", encoding="utf-8") as script:
        script.write("\n# %%\n1 / 0\n")
    for command in ("run", "accept"):
        assert main([command, CHAPTER]) == 1
        assert "ZeroDivisionError" in capsys.readouterr().err
    assert (built.read_bytes(), committed.read_bytes()) == before


def test_claims_come_from_the_stored_runs(project, capsys):
    def verdicts():
        assert main(["claims", "--json"]) == 0
        return {entry["id"]: entry for entry in json.loads(capsys.readouterr().out)}

    assert verdicts()["C4"]["verdict"] == "not run"
    shutil.copytree(ROOT / "results" / "sequential", project.published.root / "sequential")
    claim = verdicts()["C4"]
    assert (claim["scale"], claim["seeds"]) == ("paper", 20)
    assert claim["interval"][0] < claim["estimate"] < claim["interval"][1]


def test_train_ends_with_its_numbers(project, capsys):
    assert main(["train", CHAPTER]) == 0
    assert capsys.readouterr().out.startswith(f"{CHAPTER}.patches  final loss: 0.023")


def test_a_learner_that_diverges_is_named(project, capsys):
    command = "train permuted_mnist --only mlp.four.plain -p mlp.four.plain.lr 1e30 --jobs 1"
    assert main(command.split()) == 0
    assert "mlp.four.plain diverged on seeds [0, 1, 2]" in capsys.readouterr().err


def save_digits(path, rows=slice(200), shape=(8, 8)):
    x, y, test_x, test_y, _ = load_images("digits")
    x, test_x = x[rows].view(-1, *shape), test_x.view(-1, *shape)
    np.savez(path, x_train=x, y_train=y[rows], x_test=test_x, y_test=test_y)


def test_a_shape_that_some_run_cannot_take_stops_all_training(project, capsys):
    save_digits("flat.npz", shape=(64,))
    assert main(["train", "permuted_mnist", "-p", "dataset", "flat.npz"]) == 1
    assert "conv network needs images" in capsys.readouterr().err
    assert not list(project.own.root.rglob("*.npz"))


def write_pair(name, *cells):
    notebook = jupytext.reads("".join(f"# %%{cell}\n" for cell in cells), "py:percent")
    for suffix in ("ipynb", "py"):
        jupytext.write(notebook, f"notebooks/{name}.{suffix}")
    return notebook


def test_a_data_file_is_read_once_from_where_the_command_was_given(project, monkeypatch):
    write_pair(
        "permuted_mnist",
        ' tags=["parameters"]\nprepared = None',
        """
from cllib.book.study import Study
study = Study("permuted_mnist", prepared=prepared)
(run,) = study.train("mlp.four.plain").values()
print(len(run.experiment.stream.source.held.train_x))""",
    )
    save_digits("data.npz", slice(300))
    monkeypatch.chdir("notebooks")
    save_digits("data.npz", slice(200))
    train = schedule.train

    def replaced_meanwhile(stores, plan, resources):
        save_digits("data.npz", slice(100))
        return train(stores, {"": plan["permuted_mnist.mlp.four.plain"]}, resources)

    monkeypatch.setattr(schedule, "train", replaced_meanwhile)
    assert main(["run", "permuted_mnist", "-p", "dataset", "data.npz"]) == 0
    executed = nbformat.read(notebooks.built(project, "permuted_mnist"), 4)
    assert executed.cells[-1].outputs[0].text == "200\n"
    assert len(list(project.own.root.rglob("*.npz"))) == 1


def test_accept_keeps_an_edit_to_either_half_in_its_own_python(project, monkeypatch):
    foreign = project.root / "kernels" / "python3" / "kernel.json"
    foreign.parent.mkdir(parents=True)
    foreign.write_text(json.dumps({"argv": ["gone"], "display_name": "old", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(project.root))
    notebook = write_pair("guide", "\nprint(1)")
    script = Path("notebooks/guide.py")
    script.write_text(script.read_text() + "\n# %%\nearlier_edit = 1\n")
    os.utime(script, (0, 0))
    notebook.cells.append(nbformat.v4.new_code_cell("print(6 * 7)"))
    nbformat.write(notebook, "notebooks/guide.ipynb")

    assert main(["accept", "guide"]) == 0
    assert nbformat.read("notebooks/guide.ipynb", 4).cells[-1].outputs[0].text == "42\n"
    assert "6 * 7" in script.read_text()
    (kept,) = Path("_build/replaced").iterdir()
    assert "earlier_edit" in kept.read_text()


def test_an_open_kernel_asks_for_a_restart_after_an_edit(project, monkeypatch):
    chapter = study.Study(CHAPTER)
    monkeypatch.setitem(source._SAVED_AT, source.PACKAGE / "ideas" / "bundle.py", 0)
    for cell in (lambda: study.Study(CHAPTER), chapter.train, lambda: study.source(main)):
        with pytest.raises(UsageError, match="bundle.py has changed.*restart the kernel"):
            cell()


def test_the_book_is_not_built_from_notebooks_of_other_code(project, monkeypatch, capsys):
    monkeypatch.setattr("cllib.book.site.NOTEBOOKS", ["guide"])
    write_pair("guide", "\nprint(1)")
    assert main(["run", "guide"]) == 0
    monkeypatch.setattr(notebooks, "code_digest", lambda: "edited")
    assert main(["book"]) == 1
    assert "first: cllib run guide" in capsys.readouterr().err
