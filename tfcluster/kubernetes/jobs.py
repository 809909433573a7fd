"""`render --to kubernetes`: an Indexed Job for each job of the spec, and one for the launcher."""

import json
import math
from dataclasses import replace
from typing import Any

from tfcluster.kubernetes.naming import PORT
from tfcluster.kubernetes.notices import common_notices
from tfcluster.kubernetes.objects import CONTAINER, ENTRY_POINT, LARGEST_COUNT, Objects, merged
from tfcluster.kubernetes.runtime.orders import REPLACEABLE
from tfcluster.kubernetes.yaml_out import Manifest
from tfcluster.spec import Spec
from tfcluster.spec.expansion import escape
from tfcluster.spec.model import Pod

_SPEC_KEYS = (
    "format",
    "name",
    "wait_for",
    "restarts",
    "max_restarts",
    "timeouts",
    "malloc",
    "backend",
)
_JOB_KEYS = (
    "replicas",
    "restarts",
    "restart_on",
    "threads",
    "gpus",
    "ports",
    "server",
    "placeholders",
)
# Room for two processes with TensorFlow. A pod above its request is the first to be evicted.
_LAUNCHER = Pod(resources={"requests": {"cpu": "250m", "memory": "1Gi"}})
_REPORT_SECONDS = 10


def render_jobs(spec: Spec, image: str | None) -> tuple[list[Manifest], list[str]]:
    """The objects in the order to create them, and the notices. Raises SpecError."""
    notices = common_notices(spec, [])
    objects = Objects(spec, image)
    service = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": objects.selector,
        "ports": [{"name": "tensorflow", "port": PORT}],
    }
    return [
        objects.network_policy(),
        objects.manifest("v1", "Service", objects.names.cluster, spec=service),
        *objects.secrets(),
        _launcher(objects),
        *(_tasks(objects, name) for name in spec.jobs),
    ], notices


def _launcher(objects: Objects) -> Manifest:
    settings = objects.settings
    # The resources at the top level are what a task needs, and may include a GPU.
    pod = merged(merged(replace(settings, resources={}), _LAUNCHER), settings.launcher)
    if settings.launcher and settings.launcher.resources:
        pod = replace(pod, resources=settings.launcher.resources)
    if not pod.image:
        pod = replace(pod, image=objects.pod_of(next(iter(objects.spec.jobs))).image)
    return _job(objects, objects.names.cluster, 1, pod, ["launcher"], [], backoffLimit=0)


def _tasks(objects: Objects, name: str) -> Manifest:
    job = objects.spec.jobs[name]
    # A task is restarted inside its pod. Kubernetes only replaces a pod that it has lost.
    final = {"containerName": CONTAINER, "operator": "NotIn", "values": list(REPLACEABLE)}
    return _job(
        objects,
        objects.names.job(name),
        job.replicas,
        objects.pod_of(name),
        ["task", name, *(["--", *job.command] if job.command else [])],
        objects.secret_env(name),
        backoffLimitPerIndex=min(job.restarts + objects.spec.restarts, LARGEST_COUNT),
        podFailurePolicy={"rules": [{"action": "FailIndex", "onExitCodes": final}]},
    )


def _job(
    objects: Objects,
    name: str,
    pods: int,
    pod: Pod,
    args: list[str],
    env: list[Manifest],
    **policy: Any,
) -> Manifest:
    timeouts = objects.spec.timeouts
    # Twice `stop`, since the ps is stopped after the other tasks.
    grace = math.ceil(2 * timeouts.stop) + _REPORT_SECONDS
    if timeouts.run is not None:
        # Only a last resort: this clock starts sooner than the launcher's, and at its end the pods
        # are deleted with their logs, where the launcher would have named the late tasks.
        waits = objects.settings.pending + timeouts.start + timeouts.heartbeat
        waits += max(job.linger or 0 for job in objects.spec.jobs.values())
        policy["activeDeadlineSeconds"] = math.ceil(timeouts.run + waits) + grace
    if pod.pod.get("hostNetwork"):  # so that the scheduler gives each pod a node of its own
        others = [p for p in pod.container.get("ports", ()) if p.get("containerPort") != PORT]
        ports = [*others, {"containerPort": PORT, "hostPort": PORT}]
        pod = replace(pod, container=pod.container | {"ports": ports})
    template = objects.template(
        pod,
        [pod.python or "python", *ENTRY_POINT],
        args,
        [*env, {"name": "TFCLUSTER_SPEC", "value": escape(_spec_for_pods(objects))}],
        subdomain=objects.names.cluster,
        restartPolicy="Never",
        terminationGracePeriodSeconds=grace,
    )
    counts = {"completionMode": "Indexed", "completions": pods, "parallelism": pods}
    return objects.manifest(
        "batch/v1", "Job", name, spec={**counts, **policy, "template": template}
    )


def _spec_for_pods(objects: Objects) -> str:
    """The spec as pods need it. Of `env` it has only names, and of a command only the program."""
    spec, settings = objects.spec, objects.settings
    data = spec.to_data()
    jobs = {
        name: {
            **{key: data["jobs"][name][key] for key in _JOB_KEYS},
            "command": job.command[:1] if job.command else None,
            "env": dict.fromkeys([*spec.env, *job.env], ""),
        }
        for name, job in spec.jobs.items()
    }
    kubernetes = {"namespace": settings.namespace, "pending": settings.pending}
    return json.dumps(
        {**{key: data[key] for key in _SPEC_KEYS}, "jobs": jobs, "kubernetes": kubernetes}
    )
