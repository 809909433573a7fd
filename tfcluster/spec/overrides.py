"""`--set KEY=VALUE`."""

from tfcluster.errors import SpecError
from tfcluster.spec import limits
from tfcluster.spec.roles import ROLES, find_job
from tfcluster.spec.tree import (
    Entry,
    canonical_name,
    did_you_mean,
    has_free_names,
    is_null,
    legible,
    spec_error,
)
from tfcluster.spec.yaml_text import tree_from_yaml


def apply_override(root: Entry, override: str) -> None:
    origin = f"--set {legible(override, limits.ECHOED)}"
    path, equals, text = override.partition("=")
    key = _split_key(path.strip(), root)
    if not equals or not all(key):
        raise SpecError(f"{origin}: Write KEY=VALUE, such as jobs.worker.replicas=8.")
    value = tree_from_yaml(text, lambda line: origin, key)

    jobs = _job_names(root)
    sets_whole_job = _is_job(key) and isinstance(value.value, dict)
    if key[0] == "jobs" and key[1:] and key[1] not in (*jobs, *ROLES) and not sets_whole_job:
        # Any name makes a job, so a typo would otherwise add one and leave the real one as it was.
        to_add = f"To add it, write --set 'jobs.{legible(key[1])}={{replicas: 1}}'."
        advice = did_you_mean(key[1], jobs, to_add)
        raise spec_error(origin, key[:2], f"is no job of this spec. {advice}")
    if _is_job(key) and _is_count(value):
        key = (*key, "replicas")

    parent = root
    for depth, name in enumerate(key[:-1], 1):
        parent = parent.value.setdefault(name, Entry({}, origin))
        if is_null(parent.value):
            parent.value = {}
        elif _is_job(key[:depth]) and _is_count(parent):
            parent.value = {"replicas": Entry(parent.value, parent.origin)}
        elif not isinstance(parent.value, dict):
            raise spec_error(origin, key[:depth], "has no keys inside it. Set it as a whole.")
    parent.value[key[-1]] = value


def _split_key(path: str, root: Entry) -> tuple[str, ...]:
    key: tuple[str, ...] = ()
    names = path.split(".", limits.DEPTH)
    for position, name in enumerate(names):
        if has_free_names(key):
            return (*key, ".".join(names[position:]))
        existing = find_job(name, _job_names(root)) if key == ("jobs",) else None
        key = (*key, existing or canonical_name(key, name))
    return key


def _job_names(root: Entry) -> list[str]:
    jobs = root.value.get("jobs")
    return list(jobs.value) if jobs and isinstance(jobs.value, dict) else []


def _is_job(key: tuple[str, ...]) -> bool:
    return len(key) == 2 and key[0] == "jobs"


def _is_count(job: Entry) -> bool:
    return not isinstance(job.value, dict | list)
