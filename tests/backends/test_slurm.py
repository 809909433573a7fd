"""Jobs on a real Slurm with two nodes of 4 CPUs and 2 GPUs."""

import json
import os
import re
import shutil
import signal
import time

import pytest
from backends.hostile import HOSTILE
from backends.services import eventually
from programs import TFCLUSTER
from waiting import TIMEOUT, until

from tfcluster.backends.allocation import Allocation, NodeShare
from tfcluster.backends.client import Queries
from tfcluster.backends.sbatch import batch_script
from tfcluster.errors import LaunchError, SpecError
from tfcluster.spec import load_spec, spec_from_dict
from tfcluster.system.event_loop import EventLoop
from tfcluster.system.processes import is_paused

SHARE = ["sh", "-c", "echo $(hostname) $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES"]
WAITING = {"worker": {"replicas": 2, "command": ["sh", "-c", "echo up; exec sleep 600"]}}


class Job:
    def __init__(self, slurm, folder, number):
        self._slurm, self._folder, self.number = slurm, folder, number

    @property
    def screen(self):
        path = self._folder / f"slurm-{self.number}.out"
        return path.read_text() if path.exists() else ""

    def expect(self, text, count=1):
        eventually(lambda: self.screen.count(text) >= count, explain=lambda: self.screen)

    def start_again(self):
        """Slurm holds a requeued job back for two minutes.

        It needs some delay, since a node refuses a job in the second in which it ended there.
        """
        eventually(lambda: self._slurm.job(self.number)["Reason"] == "BeginTime")
        self._slurm.ask("scontrol", "update", f"JobId={self.number}", "StartTime=now+2")

    def finish(self, state, status):
        """Checks Slurm's state and the run's status, and that nothing is left."""
        ask = self._slurm.ask
        until(lambda: not ask("squeue", "--noheader"), explain=lambda: self.screen, pause=0.5)
        assert self._slurm.job(self.number)["JobState"] == state, self.screen
        self._slurm.assert_idle()
        (summary,) = self._folder.glob(".tfcluster/runs/*/summary.json")
        assert json.loads(summary.read_text())["status"] == status, self.screen
        return self


@pytest.fixture
def submit(slurm, program, tmp_path):
    def submit(jobs, *args, code=0, **settings):
        (tmp_path / "spec.yaml").write_text(json.dumps({"jobs": jobs, **settings}))
        run = program(*slurm.prefix, *TFCLUSTER, "submit", "spec.yaml", *args)
        assert run.process.wait(TIMEOUT) == code, run.screen
        return Job(slurm, tmp_path, *run.expect(r"Submitted batch job (\d+)"))

    return submit


@pytest.fixture
def queue(slurm, tmp_path):
    """Like `submit`, but renders the script in this process, which saves starting the command."""

    def queue(jobs, *options, **settings):
        (tmp_path / "spec.yaml").write_text(json.dumps({"jobs": jobs, **settings}))
        (tmp_path / "job.sh").write_text(batch_script(load_spec(tmp_path / "spec.yaml"), options))
        number = slurm.ask("sbatch", "--parsable", f"--chdir={tmp_path}", tmp_path / "job.sh")
        return Job(slurm, tmp_path, number)

    return queue


@pytest.fixture
def run_inside(slurm, run_spec):
    """Runs a spec behind a command such as salloc."""

    def run(entry, jobs, **settings):
        prefix = [*slurm.prefix, *entry.split()]
        return run_spec(jobs, prefix=prefix, **{**slurm.settings(), **settings})

    return run


def shares(run):
    return [line for _, line in sorted(re.findall(r"(?m)^(\w+:\d) *\| (.*)$", run.screen))]


def test_a_queued_job_runs_the_spec_as_it_was_submitted(slurm, submit, script, tmp_path):
    script("print(json.dumps([socket.gethostname(), sys.argv[1:], os.environ['TEXT']]))")
    jobs = {"worker": {"command": ["python", "script.py", *HOSTILE]}}
    args = ["--set", "jobs.worker.replicas=2", "--", "--hold", "-N", "2", "--export=NONE"]
    settings = {"backend": "ssh", "hosts": ["elsewhere"], "env": {"TEXT": "".join(HOSTILE)}}
    job = submit(jobs, *args, **settings)
    (tmp_path / "spec.yaml").unlink()
    slurm.ask("scontrol", "release", job.number)
    job.finish("COMPLETED", "succeeded")
    assert [*map(json.loads, shares(job))] == [[node, HOSTILE, "".join(HOSTILE)] for node in "ab"]


def test_the_jobs_exit_status_is_the_runs(slurm, submit):
    command = ["sh", "-c", "[ {index} = 1 ] && exit 7; exec sleep 600"]
    job = submit({"worker": {"replicas": 2, "command": command}}, "--", "-N2", "--wait", code=7)
    assert "Root cause: worker:1" in job.finish("FAILED", "failed").screen
    assert slurm.job(job.number)["ExitCode"] == "7:0"


def test_scancel_is_an_interruption_and_leaves_nothing(slurm, queue, script):
    command = script("""
        subprocess.run("setsid sh -c 'trap \\"\\" TERM; exec sleep 600' &", shell=True)
        if me == "worker:0":
            signal.signal(signal.SIGTERM, lambda *_: (time.sleep(1), print("saved"), os._exit(0)))
        print("up")
        signal.pause()
    """)
    jobs = {"worker": {"replicas": 2, "command": command, "restarts": 3}}
    job = queue(jobs, "-N2", timeouts={"stop": 3})
    job.expect("| up", 2)
    slurm.ask("scancel", job.number)
    screen = job.finish("CANCELLED", "interrupted").screen
    assert f"Slurm job {job.number} was cancelled" in screen
    assert "| saved" in screen
    assert not re.search("Root cause|Restarting", screen)
    assert slurm.job(job.number)["ExitCode"] == "143:0"


def test_a_warning_for_the_batch_step_alone_is_passed_on(slurm, queue):
    command = ["sh", "-c", "trap 'echo warned; exit 0' USR2; echo up; sleep 600 & wait"]
    job = queue({"worker": {"replicas": 2, "command": command}}, "-N2")
    job.expect("| up", 2)
    slurm.ask("scancel", "--batch", "--signal=USR2", job.number)
    assert job.finish("COMPLETED", "succeeded").screen.count("| warned") == 2


def test_term_to_the_batch_step_alone_lets_the_launcher_stop_the_tasks(slurm, queue):
    job = queue(WAITING, "-N2")
    job.expect("| up", 2)
    slurm.ask("scancel", "--batch", "--signal=TERM", job.number)
    assert "Had to be stopped: worker:0, worker:1" in job.finish("FAILED", "interrupted").screen


def test_the_time_limit_is_an_interruption_and_leaves_nothing(slurm, queue):
    job = queue(WAITING, "-N2", "--time=10")
    job.expect("| up", 2)
    slurm.ask("scontrol", "update", f"JobId={job.number}", "EndTime=now")  # noticed within 30 s
    assert "reached its time limit" in job.finish("TIMEOUT", "interrupted").screen


def test_a_job_that_is_warned_and_preempted_blames_no_task_and_resumes_from_its_checkpoint(
    slurm, queue, script, tmp_path
):
    command = script("""
        import tfcluster

        signal.signal(signal.SIGUSR1, lambda *_: open("warned", "w").close())
        starts = tfcluster.current_task().variable("starts", 0)
        starts.assign_add(1)
        print("start", starts.read())
        if "SLURM_RESTART_COUNT" not in os.environ:
            while not os.path.exists("warned"):
                time.sleep(0.05)
            print("warned in start", starts.read())
            time.sleep(600)
    """)
    jobs = {"ps": 1, "worker": {"command": command, "preload": True, "restarts": 3}}
    saves = {"dir": "saved", "every": 0.5}
    job = queue(jobs, "-N1", "--exclusive", "--open-mode=append", checkpoint=saves)
    job.expect("| start 1")

    slurm.ask("scancel", "--signal=USR1", job.number)  # which the ps and the checkpointer outlive
    job.expect("| warned in start 1")
    older = {*tmp_path.glob("saved/ckpt-*")}
    eventually(lambda: len({*tmp_path.glob("saved/ckpt-*")} - older) > 1)

    slurm.ask("sbatch", "--partition=urgent", "-N2", "--output=/dev/null", "--wrap=true")
    job.expect("Waiting for Slurm")
    assert re.search(f"(?s)job {job.number} was preempted.*interrupted after", job.screen)
    assert slurm.job(job.number)["JobState"] == "RUNNING"

    slurm.ask("scontrol", "requeue", job.number)  # as Slurm would at the end of the grace time
    job.start_again()
    job.expect("succeeded after")
    assert "| start 2" in job.screen
    assert not re.search("Root cause|Restarting|Also failed", job.screen)


def test_a_requeue_is_an_interruption(slurm, queue, tmp_path):
    job = queue(WAITING, "-N2", restarts=3)
    job.expect("| up", 2)
    slurm.ask("scontrol", "requeue", job.number)
    job.expect("interrupted after")
    assert f"Slurm job {job.number} was requeued" in job.screen
    assert not re.search("Root cause|Restarting", job.screen)


@pytest.mark.parametrize("inside", [True, False], ids=["batch", "launcher outside the job"])
def test_a_job_goes_on_after_a_suspension_that_outlasts_its_timeouts(
    slurm, queue, run_inside, tmp_path, inside
):
    command = ["sh", "-c", "echo up; until [ -e resumed ]; do sleep 0.05; done"]
    jobs, timeouts = {"worker": {"replicas": 2, "command": command}}, {"heartbeat": 2, "run": 6}
    if inside:
        number = (run := queue(jobs, "-N2", timeouts=timeouts)).number
    else:
        number = slurm.admit()["SLURM_JOB_ID"]
        run = run_inside(f"env SLURM_JOB_ID={number}", jobs, timeouts=timeouts)
    until(lambda: run.screen.count("| up") == 2, explain=lambda: run.screen)
    slurm.ask("scontrol", "suspend", number)
    eventually(lambda: any(map(is_paused, slurm.network["b"].processes())))
    time.sleep(4)  # the suspension itself, after Slurm's 2 s between TSTP and STOP
    slurm.ask("scontrol", "resume", number)
    (tmp_path / "resumed").touch()
    run.finish("COMPLETED", "succeeded") if inside else run.finish()


def test_a_launcher_that_slurm_does_not_signal_still_sees_an_interruption(slurm, run_inside):
    number = slurm.admit()["SLURM_JOB_ID"]
    run = run_inside(f"env SLURM_JOB_ID={number}", WAITING)
    run.expect(r"\| up", 2)
    slurm.ask("scancel", number)
    assert (run.finish(143).summary["status"], run.summary["cause"]) == ("interrupted", None)
    slurm.assert_idle()
    late = run_inside(f"env SLURM_JOB_ID={number}", WAITING).finish(1)
    assert "was cancelled or has ended. Start a new job" in late.screen


def test_a_node_that_is_cut_off_is_named_and_ends_its_tasks(slurm, run_inside):
    b, number = slurm.network["b"], slurm.admit()["SLURM_JOB_ID"]
    run = run_inside(f"env SLURM_JOB_ID={number}", WAITING, timeouts={"heartbeat": 3})
    run.expect(r"\| up", 2)
    slurm.network.cut_off(b)
    eventually(lambda: not slurm.strays(b), explain=slurm.strays)
    assert re.search(r"Root cause: Lost the host b.* silent", run.finish(1).screen)


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("salloc -n3 -c2 --gpus-per-task=1", ["a 4 0,1", "b 2 0", "a 4 0,1"]),
        ("salloc --gpus=3 --ntasks-per-gpu=1", ["a 2 0,1", "b 1 0", "a 2 0,1"]),
        ("salloc -N2 -n2 --gpus=2 -m plane=1", ["a 1 0", "b 1 0", "a 1 0"]),
        # As when one job submits another.
        ("salloc -N2 -n2 env SLURM_MEM_PER_CPU=1 SLURM_MEM_PER_NODE=1", ["a 1", "b 1", "a 1"]),
        ("salloc -N2 --exclusive srun -N1 -n1 -c1 -l", ["a 4 0,1", "b 4 0,1", "a 4 0,1"]),
    ],
)
def test_the_tasks_get_all_that_the_job_has_on_their_node(run_inside, entry, expected):
    run = run_inside(entry, {"worker": {"replicas": 3, "command": SHARE}})
    until(lambda: run.process.poll() is not None)
    found = [run.log(f"worker:{index}").decode().strip() for index in range(3)]
    assert sorted(found) == sorted(expected), run.screen


def test_hosts_and_options_apply_and_wrong_ones_name_the_cure(slurm, tmp_path):
    job = slurm.admit("-N2", "-n8", "--gpus-per-node=2")

    def run(**settings):
        jobs = {"worker": {"replicas": 2, "command": SHARE}}
        with slurm.launch(job, jobs=jobs, workdir=tmp_path, **settings) as cluster:
            cluster.wait(TIMEOUT)
        return [task.logs() for task in cluster]

    options = {"srun": ["--cpus-per-task=2", "--gpus=1", "--hint=nomultithread"]}
    assert run(hosts=["b"], slurm=options) == ["b 2 0\n"] * 2
    with pytest.raises(
        SpecError, match=r"worker:0 is to run on c, but Slurm job \d+ has only a, b"
    ):
        run(hosts=["c"])
    for options, error, message in [
        ({"srun": "--label"}, SpecError, "slurm.srun has --label"),
        ({"srun": "--no-such"}, LaunchError, "On a, b: srun could not .* Check slurm.srun"),
        ({"srun": "-c99"}, LaunchError, "srun could not .* Check slurm.srun"),
        ({"python": "/no/python"}, LaunchError, "/no/python cannot be run. Set slurm.python"),
    ]:
        with pytest.raises(error, match=message):
            run(slurm=options)
    slurm.assert_idle()


def test_the_end_of_a_job_is_seen_though_its_term_hits_the_question(tmp_path, monkeypatch):
    first = f"[ -e {tmp_path}/asked ] || {{ touch {tmp_path}/asked; kill $$; }}"
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{first}\necho ' JobState=TIMEOUT Reason=None'")
    (tmp_path / "scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    loop, answers = EventLoop(), []
    queries = Queries(loop, dict(os.environ))
    Allocation("7", {}).ask_ending(queries, lambda why: (answers.append(why), loop.stop()))
    loop.run()
    loop.close()
    assert answers == ["Slurm job 7 reached its time limit."]


def test_the_launcher_goes_on_while_scontrol_hangs(slurm, run_inside, tmp_path):
    (tmp_path / "bin").mkdir()
    hang = f"[ -e {tmp_path}/failed ] && touch {tmp_path}/asked && exec sleep 600"
    real = shutil.which("scontrol")
    (tmp_path / "bin/scontrol").write_text(f'#!/bin/sh\n{hang}\nexec {real} "$@"')
    (tmp_path / "bin/scontrol").chmod(0o755)
    talk = "until [ -e asked ]; do sleep 0.05; done; echo meanwhile; exec sleep 600"
    command = ["sh", "-c", f"[ {{index}} = 0 ] && touch failed && exit 3; {talk}"]
    entry = f"env SLURM_JOB_ID={slurm.admit()['SLURM_JOB_ID']} PATH={tmp_path}/bin:{os.defpath}"
    run = run_inside(entry, {"worker": {"replicas": 2, "command": command}})
    run.expect("meanwhile")
    run.process.send_signal(
        signal.SIGINT
    )  # which only gets ahead of the failure if it is handled at once
    run.finish(130)


def test_outside_an_allocation_it_says_how_to_get_one(run_inside):
    screen = run_inside("", WAITING).finish(2).screen
    assert "`tfcluster submit SPEC`, or run this under `salloc`" in screen


@pytest.mark.parametrize(
    ("nodes", "jobs", "expected"),
    [
        ([NodeShare(8, 0)] * 2, {"ps": 1, "worker": 4}, "a b a b a"),
        ([NodeShare(1, 0), NodeShare(3, 0)], {"worker": 4}, "b b a b"),
        ([NodeShare(2, 0)] * 2, {"worker": 3, "ps": {"hosts": ["a"]}}, "b a b a"),
        ([NodeShare(8, 1)] * 2, {"chief": {"gpus": 1}, "ps": 1, "worker": {"gpus": 1}}, "a a b"),
        ([NodeShare(8, 1), NodeShare(1, 2)], {"chief": {"gpus": 1}, "worker": {"gpus": 2}}, "a b"),
    ],
)
def test_tasks_go_where_the_job_has_room(nodes, jobs, expected):
    spec = spec_from_dict({"jobs": jobs, "backend": "slurm"})
    placed = Allocation("1", dict(zip("ab", nodes, strict=True))).place(spec)
    assert " ".join(placed.values()) == expected
