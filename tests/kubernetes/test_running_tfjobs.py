"""TFJobs under `tfcluster run`, and the rendered replicas under an operator's TF_CONFIG."""

import json
import subprocess

import pytest
from kubernetes import hostile
from kubernetes.pods import process_of
from kubernetes.samples import kubeflow_file
from programs import TFCLUSTER

import tfcluster

SHOW = "import os, sys; print(os.environ['TF_CONFIG'], *sys.argv[1:], sep='\\n')"


def tfjob(spec=None, **roles):
    """Each role is a shell script, in which `$me` is the task, with more of its settings."""
    replicas = {}
    for name, (script, settings) in roles.items():
        command = ["sh", "-c", f"me=$TFCLUSTER_TASK; {script}"]
        pod = {"containers": [{"name": "tensorflow", "image": "i", "command": command}]}
        replicas[name] = {**settings, "template": {"spec": pod}}
    body = {**(spec or {}), "tfReplicaSpecs": replicas}
    return json.dumps({"apiVersion": "kubeflow.org/v1", "kind": "TFJob", "spec": body})


@pytest.fixture
def run(program, tmp_path):
    def run(text, *args):
        (tmp_path / "job.yaml").write_text(text)
        return program(*TFCLUSTER, "run", "job.yaml", "--set", "timeouts.linger=0", *args)

    return run


def test_it_succeeds_with_worker_0_and_restarts_by_policy(run):
    first = "until [ -e back ]; do sleep 0.05; done; [ $TFCLUSTER_ATTEMPT = 1 ] || kill -9 $$$$"
    job = tfjob(
        Worker=(
            f"[ $me = worker:1 ] && exec sleep 1000; {first}",
            {"replicas": 2, "restartPolicy": "ExitCode"},
        ),
        PS=(
            "[ $TFCLUSTER_ATTEMPT = 0 ] || { touch back; exec sleep 1000; }",
            {"restartPolicy": "Always"},
        ),
    )
    done = run(job).finish()
    restarts = {name: task["restarts"] for name, task in done.summary["tasks"].items()}
    assert restarts == {"worker:0": 1, "worker:1": 0, "ps:0": 1}
    assert done.screen.count("Ignored in this TFJob: image.") == 1


def test_the_backoff_limit_ends_a_job_that_keeps_failing(run):
    job = tfjob(
        {"runPolicy": {"backoffLimit": 1}}, Chief=("exit 3", {"restartPolicy": "OnFailure"})
    )
    assert run(job).finish(3).summary["tasks"]["chief:0"]["restarts"] == 1


def test_the_evaluator_finishes_after_the_chief_and_the_ps_is_not_waited_for(program, tmp_path):
    job = tfjob(
        {"runPolicy": {"cleanPodPolicy": "None"}},
        Chief=("true", {}),
        PS=("exec sleep 1000", {}),
        Evaluator=("until [ -e go ]; do sleep 0.05; done; echo final score", {}),
    )
    (tmp_path / "job.yaml").write_text(job)
    run = program(*TFCLUSTER, "run", "job.yaml", "--set", "jobs.ps.linger=0")
    run.expect("Waiting up to 600 s more for evaluator:0")
    (tmp_path / "go").touch()
    assert run.finish().lines_of("evaluator:0") == ["final score"]
    assert [task for task, end in run.summary["tasks"].items() if end["stopped"]] == ["ps:0"]


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["python", "-u", "train.py"], 2),
        (["python", "-m", "trainer.task"], 1),
        (["python", "-c", "import trainer"], 1),
        (["sh", "-c", "./train.sh"], 127),
    ],
)
def test_a_script_that_only_the_image_has_fails_once(run, command, code):
    job = tfjob(Worker=("", {"replicas": 2, "restartPolicy": "OnFailure"}))
    done = run(job, "--", *command).finish(code)
    assert [task["restarts"] for task in done.summary["tasks"].values()] == [0, 0]
    assert done.screen.count('give the command after "--"') == 1


def test_launch_takes_a_tfjob(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text(tfjob(Master=("echo I am $me", {})))
    with tfcluster.launch(path) as cluster:
        cluster.wait()
        assert "I am master:0" in cluster["master:0"].logs()


def test_kubeflows_examples_run_with_the_command_that_only_their_image_has(run):
    asked = run(kubeflow_file("multi_worker.yaml").read_text()).finish(2)
    assert "job.yaml:15: spec.tfReplicaSpecs.Worker.template" in asked.screen
    assert 'Give it after "--"' in asked.screen
    asked = run(kubeflow_file("simple.yaml").read_text()).finish(2)
    assert 'give the command after "--"' in asked.screen
    for name in ("simple.yaml", "multi_worker.yaml"):
        done = run(kubeflow_file(name).read_text(), "--", "python", "-c", SHOW).finish()
        assert len(json.loads(done.lines_of("worker:0")[0])["cluster"]["worker"]) == 2


def test_a_rendered_tfjob_runs_with_its_text_intact(run, render_text):
    echo = ["python", "-c", hostile.ECHO, *hostile.WORDS]
    jobs = {"worker": {"command": [*echo, "{job}"]}, "ps": {"command": echo}}
    text = render_text({"jobs": jobs, "env": hostile.ENV}, to="tfjob").stdout
    done = run(text, "--set", "timeouts.linger=60").finish()
    assert hostile.echoed(done.log("ps:0").decode()) == [[hostile.WORDS, hostile.ENV]]
    assert hostile.echoed(done.log("worker:0").decode()) == [
        [[*hostile.WORDS, "worker"], hostile.ENV]
    ]


def replica_output(render, jobs, extra_env):
    objects = render({"jobs": jobs}, to="tfjob")
    pod = objects[-1]["spec"]["tfReplicaSpecs"]["Worker"]["template"]["spec"]
    argv, env = process_of(pod["containers"][0], objects, extra_env)
    config, *words = subprocess.check_output(argv, env=env, text=True).splitlines()
    return json.loads(config), words


def test_a_replica_gets_the_tf_config_that_it_would_get_here(render):
    worker = {"command": ["python", "-c", SHOW, "{address}"]}
    me = {"type": "worker", "index": 0}
    alone = {"cluster": {"worker": ["localhost:2222"]}, "task": me}
    assert replica_output(render, {"worker": worker}, {}) == (alone, ["localhost:2222"])

    operators = {"cluster": {"worker": ["w:2222"], "evaluator": ["e:2222"]}, "task": me}
    jobs = {"worker": {**worker, "placeholders": False}, "evaluator": 1}
    config, words = replica_output(render, jobs, {"TF_CONFIG": json.dumps(operators)})
    assert (config["cluster"], words) == ({"worker": ["w:2222"]}, ["{address}"])
