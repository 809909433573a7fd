"""Translates a Kubeflow TFJob into a spec, whose values keep the lines that they came from."""

import os
import shlex
from collections.abc import Sequence

from tfcluster.spec import limits
from tfcluster.spec.commands import has_placeholders, parse_python_command
from tfcluster.spec.container_env import ContainerEnv
from tfcluster.spec.manifest import Field
from tfcluster.spec.model import ENDLESS_RESTARTS
from tfcluster.spec.roles import TFJOB_ROLES
from tfcluster.spec.tree import Entry, did_you_mean, legible, shown
from tfcluster.spec.values import safe_name

_EVALUATOR_LINGER = "10m"  # Kubernetes sets no limit, but many evaluators never end
_RESTART_ON = {"Never": "", "OnFailure": "failure", "ExitCode": "signal", "Always": "exit"}
_RUN_POLICY = ("backoffLimit", "activeDeadlineSeconds", "cleanPodPolicy")
_CONTAINER = ("name", "command", "args", "env", "envFrom", "workingDir")


class TFJob:
    """Read it, apply any overrides to `root`, and then call `finish`."""

    def __init__(self, manifests: list[Entry], trailing: Sequence[str]) -> None:
        """`trailing` is what followed `--`: a command, or more arguments if it starts with `-`."""
        self._trailing = list(trailing)
        self._ignored: list[str] = []
        self._unknown: list[str] = []
        self._containers: dict[str, Field] = {}
        self._args: dict[str, list[str]] = {}
        tfjob, self._objects = _pick(manifests)
        self._spec = spec = tfjob["spec"]
        tfjob.others(("apiVersion", "kind", "metadata", "spec", "status"))
        self._ignored += spec.others(("tfReplicaSpecs", "runPolicy", "successPolicy", *_RUN_POLICY))
        self._ignored += spec["runPolicy"].others(_RUN_POLICY)
        roles = spec["tfReplicaSpecs"]
        self.root = Entry({"jobs": Entry(self._read_jobs(roles), roles.origin)}, tfjob.origin)
        self._read_metadata(tfjob["metadata"])
        self._read_run_policy()
        self._read_workdir()
        self._ignored += [
            f"{other['kind'].text()} {other['metadata']['name'].text()}".strip()
            for other in self._objects
            if other["kind"].text() not in ("Secret", "ConfigMap")
        ]

    def finish(self) -> str:
        """Settles what depends on the overrides. Returns the one notice, if there is any."""
        jobs = self.root.value["jobs"].value
        running = {
            name: job.value
            for name, job in (jobs.items() if isinstance(jobs, dict) else ())
            if name in self._containers and _has_replicas(job)
        }
        self._supply_commands(running)
        self.root.value.setdefault("wait_for", self._awaited(running))
        self._let_the_evaluator_finish(running)
        sentences = []
        if self._ignored:
            sentences.append(f"Ignored in this TFJob: {_listed(self._ignored)}.")
        if self._unknown:
            names = _listed(self._unknown)
            sentences.append(
                f"Only a cluster has these variables, so export any you need: {names}."
            )
        if absent := [path for job in running.values() if (path := _absent_script(job))]:
            sentences.append(
                f"This machine has no {_listed(absent)}. If only the image has it, give the "
                'command after "--", as in: -- python train.py'
            )
        return " ".join(sentences)

    def _read_jobs(self, roles: Field) -> dict[str, Entry]:
        jobs: dict[str, Entry] = {}
        for written in roles.names():
            name, role = written.lower(), roles[written]
            if name not in TFJOB_ROLES:
                known = list(TFJOB_ROLES.values())
                advice = did_you_mean(name, TFJOB_ROLES, f"The roles are {', '.join(known)}.")
                raise role.error(f"is no role of a TFJob. {advice}")
            if name in jobs:
                raise role.error("is given twice (case does not count). Keep one.")
            jobs[name] = Entry(self._read_job(name, role), role.origin)
        if not jobs:
            raise roles.error("is missing or empty. Give the TFJob a role, such as Worker.")
        return jobs

    def _read_job(self, name: str, role: Field) -> dict[str, Entry]:
        self._ignored += role.others(("replicas", "restartPolicy", "template"))
        container = self._containers[name] = self._find_container(role["template"])
        env = ContainerEnv(container, self._objects)
        self._unknown += env.unknown
        if env.entries.pop("TF_CONFIG", None):  # the operator would replace it too
            self._ignored.append("TF_CONFIG in env")
        command, self._args[name] = (
            [env.expand(word) for word in container[part].items()] for part in ("command", "args")
        )
        replicas, policy = role["replicas"], role["restartPolicy"]
        job = {
            "replicas": Entry(replicas.count() if replicas else 1, replicas.origin),
            "env": Entry(env.entries, container["env"].origin),
        }
        if restart_on := _RESTART_ON[policy.choice(*_RESTART_ON)]:
            job["restart_on"] = Entry(restart_on, policy.origin)
            job["restarts"] = Entry(ENDLESS_RESTARTS, policy.origin)
        if command:
            job["command"] = _command(command + self._args[name], container["command"].origin)
        if has_placeholders(command + self._args[name]):  # to Kubernetes they are only text
            job["placeholders"] = Entry(False, container.origin)
        return job

    def _find_container(self, template: Field) -> Field:
        self._ignored += template.others(("metadata", "spec"))
        self._ignored += template["metadata"].names()
        self._ignored += template["spec"].others(("containers", "initContainers"))
        self._ignored += ["initContainers"] if template["spec"]["initContainers"] else []
        listed = template["spec"]["containers"]
        containers = {each["name"].text(): each for each in listed.items()}
        if (container := containers.pop("tensorflow", None)) is None:
            raise listed.error('has no container named "tensorflow". Give the main one that name.')
        self._ignored += container.others(_CONTAINER)
        self._ignored += [f"the container {name}" for name in containers]
        return container

    def _read_metadata(self, metadata: Field) -> None:
        if name := metadata["name"].text() or metadata["generateName"].text().rstrip("-"):
            self.root.value["name"] = Entry(safe_name(name), metadata.origin)
        self._ignored += [key for key in ("namespace", "labels", "annotations") if metadata[key]]

    def _run_policy(self, name: str) -> Field:
        """Older files have it directly under `spec`."""
        return self._spec["runPolicy"][name] or self._spec[name]

    def _read_run_policy(self) -> None:
        limit, deadline = map(self._run_policy, ("backoffLimit", "activeDeadlineSeconds"))
        if limit:
            self.root.value["max_restarts"] = Entry(limit.count(), limit.origin)
        if deadline:
            run = Entry(deadline.count(least=1), deadline.origin)
            self.root.value["timeouts"] = Entry({"run": run}, deadline.origin)

    def _read_workdir(self) -> None:
        """A spec has one for all jobs, and the image's folders are seldom on this machine."""
        fields = [container["workingDir"] for container in self._containers.values()]
        folders = {field.text() for field in fields}
        if len(folders) == 1 and os.path.isdir(fields[0].text()):
            self.root.value["workdir"] = Entry(fields[0].text(), fields[0].origin)
        elif any(folders):
            self._ignored.append("workingDir")

    def _supply_commands(self, jobs: dict[str, dict[str, Entry]]) -> None:
        lacking = [name for name, job in jobs.items() if "command" not in job]
        given = self._trailing
        if given and not given[0].startswith("-"):
            for name in lacking or jobs:
                args = self._args[name] if lacking else []
                jobs[name]["command"] = _command(given + args, '"--"')
                if not lacking:
                    jobs[name].pop("placeholders", None)
        elif lacking:
            added = shlex.join(self._args[lacking[0]])
            raise self._containers[lacking[0]].error(
                'has no command, so only its image knows what to run. Give it after "--", as in '
                f'"-- python train.py", or with --set jobs.{lacking[0]}.command=...'
                + (f' After "--" it gets the container\'s args: {shown(added)}.' if added else "")
            )
        elif given:
            for job in jobs.values():
                _add_arguments(job["command"], given)

    def _awaited(self, jobs: dict[str, dict[str, Entry]]) -> Entry:
        policy = self._spec["successPolicy"]
        workers = "worker" if policy.choice("", "AllWorkers") else "worker:0"
        names: list[str] = [name for name in ("chief", "master") if name in jobs]
        names = names or ([workers] if "worker" in jobs else [])
        return Entry([Entry(name, policy.origin) for name in names], policy.origin)

    def _let_the_evaluator_finish(self, jobs: dict[str, dict[str, Entry]]) -> None:
        """Under the policy None, no pod is deleted at the end.

        Only the evaluator has work left by then. A ps or a worker may serve for ever, and so may
        the evaluator of a job that names no policy, whose default differs between operators.
        """
        policy = self._run_policy("cleanPodPolicy")
        keeps_pods = policy.choice("Running", "None", "All") == "None"
        timeouts = self.root.value.get("timeouts", Entry({}, "")).value
        overridden = isinstance(timeouts, dict) and "linger" in timeouts
        if keeps_pods and "evaluator" in jobs and not overridden:
            jobs["evaluator"].setdefault("linger", Entry(_EVALUATOR_LINGER, policy.origin))


def _pick(manifests: list[Entry]) -> tuple[Field, list[Field]]:
    """The TFJob, and the other objects."""
    objects: list[Field] = []
    for manifest in map(Field, manifests):
        if not isinstance(manifest.value, dict):
            raise manifest.error('has a document that is no Kubernetes object. Check its "---".')
        is_list = manifest["kind"].text().endswith("List")  # as `kubectl get` prints
        objects += manifest["items"].items() if is_list else [manifest]
    found = [each for each in objects if each["kind"].text().strip().lower() == "tfjob"]
    if not found:
        kind = (objects or [Field(manifests[0])])[0]["kind"]
        raise kind.error(
            f"is {shown(kind.value)}, but of Kubernetes' objects tfcluster reads only a TFJob. "
            "Give one, or a spec."
        )
    if len(found) > 1:
        raise found[1]["kind"].error("starts a second TFJob. Keep one in each file.")
    return found[0], [each for each in objects if each is not found[0]]


def _has_replicas(job: Entry) -> bool:
    replicas = job.value.get("replicas", Entry(1, "")) if isinstance(job.value, dict) else None
    return replicas is not None and str(replicas.value).strip() != "0"


def _command(words: list[str], origin: str) -> Entry:
    return Entry([Entry(word, origin) for word in words], origin)


def _add_arguments(command: Entry, words: list[str]) -> None:
    if isinstance(command.value, list):
        command.value += _command(words, command.origin).value
    elif Field(command) and isinstance(command.value, str):  # from --set
        command.value += " " + shlex.join(words)


def _absent_script(job: dict[str, Entry]) -> str | None:
    words = job["command"].data()
    if not isinstance(words, list) or not words or not all(isinstance(w, str) for w in words):
        return None
    try:
        python = parse_python_command(words)
        path = python.target if python.kind == "script" else ""
    except ValueError:
        path = words[1] if words[0] in ("sh", "bash") and words[1:] else words[0]
    return path if os.path.isabs(path) and not os.path.exists(path) else None


def _listed(names: list[str]) -> str:
    return ", ".join(legible(name, limits.ECHOED) for name in dict.fromkeys(names))
