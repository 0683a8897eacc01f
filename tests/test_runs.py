"""The store, resuming, and spreading work."""

import errno
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import psutil
import pytest
from numpy.testing import assert_array_equal

from cllib.book.chapters.control import QLearning
from cllib.book.chapters.kappel_baseline import SETUP
from cllib.book.chapters.memorise import Memorise
from cllib.book.verify import verify
from cllib.errors import UsageError
from cllib.ideas import bundle
from cllib.kernels.operator import plain_pytorch
from cllib.runs import checks, jobs, schedule, workers
from cllib.runs.experiment import Run, validated
from cllib.runs.store import Record, Store, address
from cllib.runs.worker import advance
from cllib.runs.workers import Resources
from cllib.training.progress import Progress

TINY = Run(Memorise(hidden=4, epochs=5), 2)
LANDER = Run(QLearning(hidden=8, episodes=30, batch=64, updates=5, test_every=10, tests=2), 2)


def trained(project, run=TINY, since=None, jobs=1, **resources):
    resources = Resources("cpu", jobs, **resources)
    return schedule.train(project.stores(since), {"run": run}, resources, quiet=True)["run"]


def assert_unbroken(result, run):
    for name, expected in advance(run.experiment, range(run.seeds)).arrays.items():
        assert_array_equal(result[name], expected, name)


def wait_for_checkpoint(project):
    deadline = time.monotonic() + 120
    while not any(project.own.root.glob("*/*/*.pt")):
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextmanager
def edit():
    """Eq. 1 without the second half of its gate."""
    encode = bundle.encode
    bundle.encode = lambda x, *maps: (encode(x, *maps)[0], x)
    checks.summarise_whole_run.cache_clear()
    try:
        yield
    finally:
        bundle.encode = encode
        checks.summarise_whole_run.cache_clear()


def test_provenance_and_reuse_by_more_seeds(project):
    first, more = trained(project), trained(project, Run(TINY.experiment, 3))
    assert more.provenance[:2] == first.provenance
    assert more.provenance[2]["seeds"] == [2]
    assert {"commit", "versions", "hardware", "seconds", "settings"} <= set(first.provenance[0])


def test_a_key_is_the_declared_name_and_every_setting():
    @validated
    class Renamed(Memorise):
        lr: float = 0.5  # a new default

    assert address(Renamed(lr=1e-3)) == address(Memorise())
    assert address(Renamed()) != address(Memorise())
    assert address(SETUP.changed(scale="unit", bfloat16=True)) != address(SETUP)


def test_fresh_runs_leave_the_published_ones_alone(project):
    first = trained(project)
    project.publish({"run": TINY})
    with project.fresh_start({"run": TINY}) as since:
        assert trained(project, since=since).provenance != first.provenance
    assert project.published_result(TINY).provenance == first.provenance
    assert len(project.own.records(TINY.experiment)) == 1


def test_an_interrupted_fresh_command_keeps_its_start(project):
    with pytest.raises(KeyboardInterrupt), project.fresh_start({"run": TINY}) as first:
        raise KeyboardInterrupt
    with project.fresh_start({"run": TINY}) as second:
        assert second == first
    with project.fresh_start({"run": TINY}) as third:
        assert third > first


def test_an_edit_retrains_and_its_undoing_brings_the_old_run_back(project):
    good = trained(project)
    with edit(), pytest.warns(UserWarning, match="stale"):
        edited = trained(project)
    assert not np.allclose(edited["loss"], good["loss"], rtol=1e-3)
    assert trained(project).provenance == good.provenance


def test_a_stale_run_is_never_published(project):
    good = trained(project)
    project.publish({"run": TINY})
    with edit():
        trained(project, since=time.time())
    project.publish({"run": TINY})
    assert project.published_result(TINY).provenance == good.provenance
    assert [status for status, _ in verify(project.published)] == ["matches"]


def test_publishing_an_edit_keeps_the_run_that_it_displaces(project):
    good = trained(project)
    project.publish({"run": TINY})
    project.own.records(TINY.experiment)[0].path.unlink()
    with edit():
        trained(project, since=time.time())
        project.publish({"run": TINY})
        assert [status for status, _ in verify(project.published)] == ["matches"]
    assert project.stores().result(TINY).provenance == good.provenance


def test_a_checkpoint_waits_for_the_code_that_wrote_it(project):
    job = jobs.Job(project.stores(), "run", TINY, [0, 1])
    paused = advance(TINY.experiment, [0, 1], seconds=0)
    job.accept(paused)
    with edit(), pytest.warns(UserWarning, match="the code has changed"):
        assert_unbroken(trained(project), TINY)
    job.release()
    job.resume()
    assert job.checkpoint == paused.checkpoint


def test_a_run_that_is_missing_afterwards_is_an_error(project, monkeypatch):
    monkeypatch.setattr(Store, "replace", lambda *_: None)
    with pytest.raises(UsageError, match="run was trained, but is not in"):
        trained(project)


@pytest.mark.parametrize("damage", ["truncated", "flipped", "text", "array", "other run"])
def test_a_bad_file_is_reported_kept_and_retrained(project, damage):
    other = Run(replace(TINY.experiment, lr=0.1), 2)
    trained(project), trained(project, other)
    path, other_path = (project.own.records(run.experiment)[0].path for run in (TINY, other))
    good = path.read_bytes()
    np.save("array.npy", [1])
    bad = {
        "truncated": good[:-50],
        "flipped": good[:200] + bytes([good[200] ^ 1]) + good[201:],
        "text": b"notes",
        "array": (project.root / "array.npy").read_bytes(),
        "other run": other_path.read_bytes(),
    }[damage]
    path.write_bytes(bad)
    with pytest.warns(UserWarning, match="ignoring it"):
        assert_unbroken(trained(project), TINY)
    assert path.read_bytes() == bad


def test_a_full_disk_loses_nothing(project, monkeypatch):
    monkeypatch.setenv("CLLIB_SLICE", "0")
    writes = []

    def fills_up(_):
        writes.append(1)
        if len(writes) == 3:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fills_up)
    with pytest.raises(UsageError, match="No space left"):
        trained(project)
    assert_unbroken(trained(project), TINY)
    assert len(writes) == 5 + 1  # one for each epoch, and the one that failed


def test_a_folder_that_cannot_be_written_is_named(project):
    (project.root / "_build").touch()  # which stops root too
    with pytest.raises(UsageError, match="cannot write .*_build"):
        trained(project)


def test_a_checkout_without_git_still_trains(project, monkeypatch):
    (project.root / ".git").mkdir()
    monkeypatch.setattr(jobs, "PACKAGE", project.root / "cllib")
    monkeypatch.setattr(jobs, "commit", jobs.commit.__wrapped__)
    monkeypatch.setenv("PATH", "")
    assert trained(project).provenance[0]["commit"] == "unknown"


def test_a_diverged_seed_is_reported_and_spares_the_others(project, monkeypatch):
    healthy = advance(TINY.experiment, [0, 1]).arrays["loss"]
    pairs, factors = Memorise.pairs, iter([np.inf, 1])
    monkeypatch.setattr(Memorise, "pairs", lambda self, rng: pairs(self, rng) * next(factors))
    result = trained(project)
    assert result.diverged == [0] and np.isnan(result["loss"][0]).all()
    assert_array_equal(result["loss"][1], healthy[1])


def test_a_checkpoint_of_another_loop_restarts():
    progress = Progress(40, {"step": 2, "opening": [1.0], "parts": {"old": 0}})
    with pytest.warns(UserWarning, match="restarting"):
        assert list(progress.steps(3, new={})) == [0, 1, 2]
    assert not progress.losses


def start(run, jobs=1):
    code = f"""
from cllib.book.chapters.control import QLearning
from cllib.book.project import Project
from cllib.runs.schedule import Resources, train
from cllib.runs.experiment import Run
train(Project.find().stores(), {{"run": {run!r}}}, Resources("cpu", {jobs}), quiet=True)"""
    return subprocess.Popen([sys.executable, "-c", code], env=os.environ | {"CLLIB_SLICE": "0.1"})


def test_a_killed_run_resumes_to_the_same_numbers(project, monkeypatch):
    process = start(LANDER)
    wait_for_checkpoint(project)
    process.kill()
    process.wait()
    assert project.stores().result(LANDER) is None
    calls = []
    monkeypatch.setattr(schedule, "advance", lambda *a: calls.append(a) or advance(*a))
    assert_unbroken(trained(project, LANDER), LANDER)
    assert calls[0][3], "it began again, and not from the checkpoint"


def test_a_killed_command_leaves_no_worker(project):
    process = start(Run(replace(LANDER.experiment, episodes=3000), 11), jobs=2)
    wait_for_checkpoint(project)
    children = psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    assert len(children) >= 2
    _, left = psutil.wait_procs(children, timeout=20)
    assert not [child for child in left if child.status() != psutil.STATUS_ZOMBIE]


def test_a_second_process_waits_for_the_first(project, monkeypatch):
    process = start(LANDER)
    wait_for_checkpoint(project)
    monkeypatch.setattr(schedule, "advance", None)  # so that training here would fail
    assert_unbroken(trained(project, LANDER), LANDER)
    assert process.wait() == 0


def test_more_jobs_give_the_same_numbers(project):
    run = Run(TINY.experiment, 22)
    result = trained(project, run, jobs=2)
    assert_array_equal(result["loss"][:20], advance(run.experiment, range(20)).arrays["loss"])
    assert result.provenance[-1]["seeds"] == [20, 21]


def local_cluster(count):
    from distributed import LocalCluster

    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    return LocalCluster(n_workers=count, **options)


def test_a_cluster_that_loses_a_worker_gives_the_same_numbers(project, monkeypatch):
    from distributed import Client

    monkeypatch.setenv("CLLIB_SLICE", "0.1")
    with local_cluster(2) as cluster, Client(cluster) as client, ThreadPoolExecutor(1) as pool:
        pids = client.run(os.getpid)
        result = pool.submit(trained, project, LANDER, scheduler=cluster.scheduler_address)
        wait_for_checkpoint(project)
        while not (busy := [worker for worker, tasks in client.processing().items() if tasks]):
            assert not result.done()
        psutil.Process(pids[busy[0]]).kill()
        assert_unbroken(result.result(180), LANDER)


def test_a_cluster_without_workers_is_named(project, monkeypatch):
    monkeypatch.setattr(workers, "PATIENCE", 0)
    with local_cluster(0) as cluster, pytest.raises(UsageError, match="has no workers"):
        trained(project, scheduler=cluster.scheduler_address)


def test_a_task_that_keeps_killing_its_worker_is_named(project, monkeypatch):
    import dask

    monkeypatch.setattr(schedule, "advance", lambda *_: os._exit(1))
    once = dask.config.set({"distributed.scheduler.allowed-failures": 0})
    with once, local_cluster(1) as cluster, pytest.raises(UsageError, match="worker .* was lost"):
        trained(project, scheduler=cluster.scheduler_address)


def test_verify_passes_a_refactor_and_names_a_change_in_the_maths(project):
    trained(project)
    project.publish({"run": TINY})
    with plain_pytorch():
        assert [status for status, _ in verify(project.published, every_seed=True)] == ["matches"]
    with edit():
        ((status, line),) = verify(project.published)
    assert status == "stale" and str(address(TINY.experiment)) in line


def test_an_unstable_run_may_round_differently_but_not_change():
    unstable = Memorise(hidden=16, lr=1)
    stored = checks.opening(unstable, [0])
    with plain_pytorch():
        assert abs(checks.opening(unstable, [0]) - stored).max() > 0.01 * np.ptp(stored)
        assert checks.opening_agrees(unstable, [0], stored)
        assert not checks.opening_agrees(replace(unstable, lr=1.03), [0], stored)


def test_without_its_data_a_run_is_checked_by_its_miniature(project, monkeypatch):
    monkeypatch.setenv("CLLIB_DATA", str(project.root))
    meta = {"format": 2, "experiment": "kappel", "settings": SETUP.settings(), "seeds": [0]}
    for experiment, expected in ((SETUP, "miniature matches"), (SETUP.nudged(1.001), "stale")):
        record = Record(meta | {"miniature": checks.miniature(experiment)}, {"opening": [[1.0]]})
        path = project.published.add(SETUP, record)
        assert [status for status, _ in verify(project.published)] == [expected]
        path.unlink()


def test_a_newer_format_is_not_misread(project):
    path = project.own.add(TINY.experiment, Record({"format": 3, "seeds": [0]}, {"opening": [[1]]}))
    with pytest.raises(UsageError, match="format 3"):
        Record.read(path)
