"""Real work under faults at random moments. `make soak` runs hundreds of seeds, and CI a few.

A seed fixes the work and the faults, but not where the scheduler has got to when one lands.
"""

import os
import uuid

import pytest
from soak.plan import draw
from soak.saboteur import PATIENCE, Saboteur
from soak.workload import ledger_faults, notes
from waiting import until

from tfcluster.protocol import directory

QUICK = [1, 2, 3]
CUT_OFF = "network", "freeze"
HOST = {"agent", "warden", "ssh", "network"}


def seeds():
    first, _, last = os.environ.get("SOAK_SEEDS", "").partition("-")
    return range(int(first), int(last or first) + 1) if first else QUICK


@pytest.mark.timeout(3 * PATIENCE)
@pytest.mark.parametrize("seed", seeds())
def test_round(seed, run_spec, tmp_path, request):
    plan, name, scratch = draw(seed), f"soak-{uuid.uuid4().hex[:12]}", tmp_path / "scratch"
    scratch.mkdir()
    sshd = request.getfixturevalue("sshd") if plan.over_ssh else None
    run = run_spec(
        **plan.spec,
        **(sshd.settings() if sshd else {}),
        name=name,
        environ={"TMPDIR": str(scratch)},
        prefix=sshd.prefix if sshd else (),
    )
    saboteur = Saboteur(run, name, sshd)
    try:
        saboteur.deal(plan.faults)
        until(lambda: run.process.poll() is not None, PATIENCE)
        check_nothing_is_left(run, name, scratch, sshd, saboteur.dealt)
        check_the_updates(run, plan, saboteur.dealt)
        check_the_blame(run, plan, saboteur.dealt)
    finally:  # shown if the round fails
        print(plan, *saboteur.dealt, f"exit {run.process.poll()}", run.screen[-6000:], sep="\n")


def check_nothing_is_left(run, name, scratch, sshd, dealt):
    def left():
        return run.processes() + (sshd.strays() if sshd else [])

    out_of_touch = any(f.target == "ssh" or (f.target, f.action) == CUT_OFF for f in dealt)
    if run.process.returncode < 0 or out_of_touch:  # the launcher could not wait for an agent
        until(lambda: not left(), 30, left)
    assert left() == []  # and so no port is held either
    assert name not in directory.names()
    assert list(scratch.iterdir()) == []


def check_the_updates(run, plan, dealt):
    violations = run.folder / "violations"
    assert not violations.exists(), violations.read_text()
    for path in [*run.folder.glob("tickets-*"), *run.folder.glob("guarded-*")]:
        assert len(set(notes(path))) == len(notes(path)), f"{path.name} has a number twice"
    if "checkpoint" in plan.spec and (run.folder / "saved/checkpoint").exists():
        import tensorflow as tf

        saved = tf.train.load_checkpoint(str(run.folder / "saved"))
        acknowledged = []
        if run.process.returncode == 0:
            acknowledged = notes(
                run.folder / f"acknowledged-{run.summary['tasks']['worker:0']['restarts']}"
            )
        if acknowledged or saved.has_tensor("table"):
            assert list(ledger_faults(saved.get_tensor("table"), acknowledged)) == []


def check_the_blame(run, plan, dealt):
    code, screen = run.process.returncode, run.screen
    harm = [fault for fault in dealt if fault.action != "pause"]
    harm = [f for f in harm if (f.target, f.action) != ("fork server", "SIGTERM")]
    hit = {fault.target for fault in harm}
    if ("Starting" not in screen and hit) or code < 0:  # before there was a run to report on
        assert hit & ({"launcher"} if code < 0 else {"launcher", "fork server", *HOST})
        return
    assert "/tfcluster/launcher/" not in screen
    assert "/tfcluster/agent/" not in screen
    summary, report = run.summary, screen.rpartition("Root cause: ")[2]
    assert summary["exit_code"] == code
    if summary["status"] == "succeeded":
        assert not plan.freezes or not dealt
        assert summary["tasks"]["worker:0"]["exit_code"] == 0
    elif plan.over_ssh and "Lost the host" in report:
        assert hit & HOST
        assert report.startswith("Lost the host b")
        assert summary["cause"] in ("worker:1", None)
    elif plan.freezes:
        (frozen,) = hit
        assert frozen == summary["cause"] or frozen in report.partition("\n")[0]
    elif summary["status"] == "interrupted":
        assert any(":" not in fault.target and fault.action != "SIGKILL" for fault in harm)
    elif summary["cause"] is None:
        assert hit & {"agent", "warden"}
        assert "agent" in report
    elif not hit & {"fork server"}:  # which takes all its tasks along
        assert summary["status"] == "failed"
        assert summary["cause"] in hit or is_a_last_save_without_its_ps(summary, harm)
        assert not is_covered_by_restarts(plan, harm)


def is_a_last_save_without_its_ps(summary, harm):
    return summary["cause"] == "tfcluster_checkpoint:0" and any(f.moment == "stop" for f in harm)


def is_covered_by_restarts(plan, harm):
    if any(fault.moment == "stop" or ":" not in fault.target for fault in harm):
        return False
    workers_only = all(fault.target.startswith("worker") for fault in harm)
    return plan.restarts == "cluster" or (plan.restarts == "task" and workers_only)
