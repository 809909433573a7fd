"""Reading a TFJob as a spec."""

import json

import pytest
import yaml

from tfcluster.spec import fill_command, spec_from_dict

JOB = """\
apiVersion: kubeflow.org/v1
kind: TFJob
metadata: {name: mnist}
spec:
  tfReplicaSpecs:
    Worker:
      replicas: 2
      template: &pod
        spec:
          containers:
            - name: tensorflow
              command: [python, t.py]
              args: [--lr, 0.10]
"""
NO_COMMAND = JOB.replace("              command: [python, t.py]\n", "")
SECRETS = """\
---
apiVersion: v1
kind: Secret
metadata: {name: keys}
data: {token: JChBKQ==}
---
apiVersion: v1
kind: ConfigMap
metadata: {name: flags}
data: {Mode: fast}
"""


def in_container(lines, job=JOB):
    return job + "".join(f"              {line}\n" for line in lines)


def test_the_smallest(load, tmp_path):
    spec = load(JOB)
    worker = spec.jobs["worker"]
    assert (spec.name, spec.workdir, spec.notices) == ("mnist", tmp_path, ())
    assert (worker.replicas, worker.restarts) == (2, 0)
    assert worker.command == ("python", "t.py", "--lr", "0.10")
    assert spec_from_dict(spec.to_data()) == spec


@pytest.mark.parametrize(
    ("more", "awaited"),
    [
        ("", ("worker:0",)),
        ("  successPolicy: AllWorkers\n", ("worker",)),
        ("    CHIEF: {template: *pod}\n  successPolicy: AllWorkers\n", ("chief",)),
        ("    master: {template: *pod}\n", ("master",)),
        ("    Chief: {replicas: 0, template: *pod}\n", ("worker:0",)),
    ],
)
def test_success_policies(load, more, awaited):
    assert load(JOB + more).wait_for == awaited


@pytest.mark.parametrize(
    ("policy", "on"), [("OnFailure", "failure"), ("ExitCode", "signal"), ("Always", "exit")]
)
def test_restart_policies(load, policy, on):
    worker = load(JOB + f"      restartPolicy: {policy}\n").jobs["worker"]
    assert worker.restart_on == on
    assert worker.restarts >= 100_000


@pytest.mark.parametrize(
    "policy",
    [
        "  runPolicy: {backoffLimit: 0, activeDeadlineSeconds: 90}",
        "  backoffLimit: 0\n  activeDeadlineSeconds: 90",
    ],
)
def test_the_run_policy_in_its_new_and_old_place(load, policy):
    spec = load(JOB + policy)
    assert (spec.max_restarts, spec.timeouts.run) == (0, 90)


@pytest.mark.parametrize(
    ("policy", "overrides", "evaluator", "others"),
    [
        ("  runPolicy: {cleanPodPolicy: None}", [], 600, 5),
        ("", [], 5, 5),
        ("  runPolicy: {cleanPodPolicy: Running}", [], 5, 5),
        ("  cleanPodPolicy: All", [], 5, 5),
        ("", ["jobs.evaluator.linger=2h"], 7200, 5),
        ("  cleanPodPolicy: None", ["timeouts.linger=0"], 0, 0),
    ],
)
def test_the_clean_pod_policy_gives_the_evaluator_time(load, policy, overrides, evaluator, others):
    spec = load(JOB + "    Evaluator: {template: *pod}\n" + policy, overrides=overrides)
    assert (spec.linger_of("evaluator:0"), spec.linger_of("worker:1")) == (evaluator, others)
    assert (spec.wait_for, spec.notices) == (("worker:0",), ())
    assert spec_from_dict(spec.to_data()) == spec


def test_variables_are_expanded_as_the_kubelet_does(load, monkeypatch):
    monkeypatch.setenv("OUTSIDE", "mine")
    lines = [
        "envFrom: [{configMapRef: {name: flags}, prefix: X_}]",
        "env:",
        "- {name: A, value: '$(B) $(X_Mode) $$(X_Mode) $HOME'}",
        "- {name: B, value: 007}",
        "- {name: C}",
        "- {name: KEY, valueFrom: {secretKeyRef: {name: keys, key: token}}}",
        "- {name: OUTSIDE, valueFrom: {secretKeyRef: {name: other, key: token}}}",
    ]
    job = JOB.replace("--lr, 0.10", "$(B), $$(B), $(KEY), $(OUTSIDE), $(HOME), '{index}'")
    spec = load(in_container(lines, job) + SECRETS)
    worker = spec.jobs["worker"]
    env = {"X_Mode": "fast", "A": "$(B) fast $(X_Mode) $HOME", "B": "007", "C": "", "KEY": "$(A)"}
    assert worker.env == env
    assert spec.notices[0].endswith("export any you need: OUTSIDE.")
    for each in (worker, spec_from_dict(spec.to_data()).jobs["worker"]):
        words = fill_command(each.command, "worker:0", {"worker": ["h:1"]})
        assert words[2:] == ["007", "$(B)", "$(A)", "mine", "$(HOME)", "{index}"]


def test_one_notice_lists_what_is_ignored(load):
    job = in_container(["image: i", "workingDir: /no/such", "env: [{name: TF_CONFIG, value: x}]"])
    job += "            - {name: proxy}\n          volumes: []\n  ttlSecondsAfterFinished: 9\n"
    spec = load("kind: Service\nmetadata: {name: board}\n---\n" + job)
    assert spec.jobs["worker"].env == {}
    assert spec.notices == (
        "c.yaml: Ignored in this TFJob: ttlSecondsAfterFinished, volumes, image, "
        "the container proxy, TF_CONFIG in env, workingDir, Service board.",
    )


def test_a_working_dir_that_exists_is_used(load, tmp_path):
    (tmp_path / "src").mkdir()
    assert load(in_container([f"workingDir: {tmp_path}/src"])).workdir == tmp_path / "src"


@pytest.mark.parametrize(
    ("job", "trailing", "commands"),
    [
        (NO_COMMAND, "python mine.py", ["python mine.py --lr 0.10"]),
        (JOB, "python mine.py", ["python mine.py"]),
        (JOB, "--epochs 1", ["python t.py --lr 0.10 --epochs 1"]),
        (
            JOB + "    PS: {template: {spec: {containers: [{name: tensorflow}]}}}\n",
            "serve",
            ["python t.py --lr 0.10", "serve"],
        ),
    ],
)
def test_what_follows_the_dashes(load, job, trailing, commands):
    spec = load(job, extra_args=trailing.split())
    assert [" ".join(each.command) for each in spec.jobs.values()] == commands


def test_overrides_use_the_keys_of_a_spec(load):
    spec = load(NO_COMMAND, overrides=["jobs.worker=3", "jobs.worker.command=ls -l", "jobs.ps=1"])
    assert (len(spec.tasks), spec.jobs["worker"].command) == (4, ("ls", "-l"))


def test_a_script_that_only_the_image_has_gets_a_notice(load):
    spec = load(JOB.replace("t.py", "/no/such.py") + "      restartPolicy: OnFailure\n")
    assert "This machine has no /no/such.py" in spec.notices[0]


def test_what_kubectl_get_prints_is_read(load):
    listed = {"apiVersion": "v1", "kind": "List", "items": [yaml.safe_load(JOB) | {"status": {}}]}
    assert load(json.dumps(listed)).tasks == ["worker:0", "worker:1"]


@pytest.mark.parametrize(
    ("job", "line", "problem"),
    [
        (NO_COMMAND, 11, 'only its image knows what to run. Give it after "--"'),
        (JOB.replace("Worker", "Workers"), 6, 'is no role of a TFJob. Did you mean "worker"?'),
        (JOB + "    worker: {template: *pod}\n", 14, "is given twice"),
        (JOB.replace("replicas", "replica"), 7, 'is not a field. Did you mean "replicas"?'),
        (JOB.replace("replicas: 2", "replicas: -2"), 7, "must be a whole number, 0 or more"),
        (JOB.replace("Worker", "Chief"), 7, "at most one chief"),
        (JOB.replace("name: tensorflow", "name: main"), 10, 'no container named "tensorflow"'),
        (JOB.replace("[python, t.py]", "python t.py"), 12, "command must be a list"),
        (JOB + "      restartPolicy: Sometimes\n", 14, 'must be "Never" or "OnFailure"'),
        (JOB + "  successPolicy: All\n", 14, '"AllWorkers"'),
        (JOB + "  cleanPodPolicy: Never\n", 14, 'must be "Running" or "None" or "All"'),
        (JOB + "  activeDeadlineSeconds: 0\n", 14, "1 or more"),
        (in_container(["env: {A: 1}"]), 14, "env must be a list"),
        (in_container(["env: [{value: 1}]"]), 14, "needs a name"),
        (in_container(["env: [{name: TFCLUSTER_TASK}]"]), 14, "tfcluster sets itself"),
        (
            in_container(["envFrom: [{secretRef: {name: keys}}]"]) + SECRETS.replace("==", "!"),
            19,
            "is not base64",
        ),
        (
            in_container(["env: [" + "{name: A, value: $(A)$(A)}, " * 22 + "]"]),
            14,
            "4,194,304 characters",
        ),
        (JOB.replace("TFJob", "PyTorchJob"), 2, "reads only a TFJob"),
        (JOB + "---\n" + JOB, 16, "starts a second TFJob"),
        (JOB + "---\nwords\n", 15, "no Kubernetes object"),
        ("kind: TFJob\nspec: {}", 2, "tfReplicaSpecs is missing"),
    ],
)
def test_errors_give_the_line(refusal, job, line, problem):
    message = refusal(job)
    assert message.startswith(f"c.yaml:{line}: ")
    assert problem in message
