"""The three ways to get a Spec: from a file, from Python, and from flags."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tfcluster.errors import SpecError
from tfcluster.spec.commands import parse_python_command
from tfcluster.spec.files import read_text
from tfcluster.spec.model import Spec
from tfcluster.spec.overrides import apply_override
from tfcluster.spec.resolving import resolve
from tfcluster.spec.roles import find_job
from tfcluster.spec.settings import json_schema, require_mapping
from tfcluster.spec.tfjob import TFJob
from tfcluster.spec.tree import Entry, did_you_mean, shown, tree_from_python
from tfcluster.spec.yaml_text import manifests_from_yaml, tree_from_yaml

__all__ = ["json_schema", "load_spec", "spec_from_dict", "spec_from_flags"]

_FLAGS = {"chief": "--chief", "worker": "--workers", "ps": "--ps", "evaluator": "--evaluator"}


def load_spec(
    path: str | os.PathLike[str], *, overrides: Sequence[str] = (), extra_args: Sequence[str] = ()
) -> Spec:
    """Reads a spec or a TFJob in YAML or JSON. Raises SpecError, with the file, line and key.

    `overrides` are like "jobs.worker.replicas=8". `extra_args` are added to every command,
    or are the command of a TFJob.
    """
    file = Path(path)
    if file.suffix == ".py":
        raise SpecError(
            f"{file}: This is a script, not a spec. "
            f"To run it on a cluster: tfcluster run --workers 2 -- python {file}"
        )
    text, locate = read_text(file), lambda line: f"{file}:{line}"
    manifests = manifests_from_yaml(text, locate)
    tfjob = TFJob(manifests, extra_args) if manifests else None
    root = tfjob.root if tfjob else tree_from_yaml(text, locate)
    require_mapping(root)
    for override in overrides:
        apply_override(root, override)
    # A spec that comes through a pipe has no folder or name of its own.
    piped = not file.is_file() or file.parent in (Path("/dev"), Path("/dev/fd"))
    name, base = ("cluster", Path()) if piped else (file.stem, file.parent)
    if tfjob is None:
        return resolve(root, name=name, base=base, extra_args=extra_args)
    notice = tfjob.finish()
    # Its commands were written for an image, so the file's own folder means nothing to them.
    spec = resolve(root, name=name, base=Path())
    return replace(spec, notices=(*spec.notices, f"{file}: {notice}")) if notice else spec


def spec_from_dict(data: Mapping[str, Any], *, name: str = "cluster") -> Spec:
    """Takes data in the shape of a spec file. `workdir` is relative to the current folder."""
    root = tree_from_python(data)
    require_mapping(root)
    return resolve(root, name=name, base=Path())


def spec_from_flags(
    *,
    ps: int,
    workers: int,
    chief: bool,
    evaluator: bool,
    on: Sequence[str] | None,
    preload: bool,
    command: Sequence[str],
    overrides: Sequence[str] = (),
) -> Spec:
    """The spec of `tfcluster run --ps 1 --workers 2 -- COMMAND`.

    The command runs on the jobs in `on`, whose items may be comma-separated, or on all but the ps.
    """
    counts = {"chief": int(chief), "worker": workers, "ps": ps, "evaluator": int(evaluator)}
    present = [job for job, count in counts.items() if count]
    commanded = _jobs_named(on, present) if on else [job for job in present if job != "ps"]
    if command and not commanded:
        raise SpecError("No job would run the command. Add --workers N or --chief, or use --on.")
    if on and not command:
        raise SpecError('--on: There is no command to run. Put one after "--".')

    jobs = {}
    for job in present:
        key = ("jobs", job)
        settings = {"replicas": Entry(counts[job], _FLAGS[job])}
        if command and job in commanded:
            settings["command"] = tree_from_python(list(command), key=(*key, "command"))
            settings["preload"] = Entry(preload, "--preload")
        jobs[job] = Entry(settings, _FLAGS[job])
    root = Entry({"jobs": Entry(jobs, "")}, "")
    for override in overrides:
        apply_override(root, override)
    return resolve(root, name=_name_of(command), base=Path())


def _jobs_named(on: Sequence[str], present: list[str]) -> list[str]:
    jobs = []
    for name in ",".join(on).replace(",", " ").split():
        job = find_job(name, present)
        if job is None:
            flag = _FLAGS.get(name.lower())
            others = f"Its jobs are {', '.join(present)}."
            advice = f"Add it with {flag}." if flag else did_you_mean(name, present, others)
            raise SpecError(f"--on: {shown(name)} is no job of this cluster. {advice}")
        jobs.append(job)
    return jobs


def _name_of(command: Sequence[str]) -> str:
    try:
        python = parse_python_command(command)
    except ValueError:
        scripts = [word for word in command[:2] if word.endswith((".py", ".sh"))]
        return Path(scripts[0]).stem if scripts else "cluster"
    if python.kind == "module":
        return python.target.rpartition(".")[2]
    return Path(python.target).stem if python.kind == "script" else "cluster"
