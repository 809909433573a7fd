"""Translates a spec into the messages that an agent acts on."""

import os
from dataclasses import asdict

from tfcluster.names import KEEPER_TASK, STATE_TASK, index_of, job_of, task_name
from tfcluster.protocol.messages import Addresses, Layout, Message, Open, Plan, Start
from tfcluster.spec import Spec, fill_command, parse_python_command, tf_config


def opening(spec: Spec) -> list[Message]:
    plans: list[Message] = []
    for task in spec.tasks:
        job = spec.jobs[job_of(task)]
        plans.append(
            Plan(
                task,
                program=job.command[0] if job.command else None,
                server=job.server,
                port=None if job.ports == "auto" else job.ports[index_of(task)],
                threads=None if job.threads == "auto" else job.threads,
                hide_gpus=job.gpus == 0 or (job.gpus is None and job_of(task) == "ps"),
                env={**spec.env, **job.env},
            )
        )
    env = {name: value for name, value in spec.env.items() if name != "TF_CONFIG"}
    if spec.checkpoint:
        plans.append(Plan(KEEPER_TASK, "python", True, None, None, hide_gpus=True, env=env))
    if "ps" not in spec.jobs:
        plans.append(Plan(STATE_TASK, None, True, None, None, hide_gpus=True, env=env))
    return [*plans, Open(str(spec.workdir), dict(os.environ), spec.malloc)]


def layout(spec: Spec, address_of: dict[str, str]) -> Layout:
    addresses = {
        name: [address_of[task_name(name, index)] for index in range(job.replicas)]
        for name, job in spec.jobs.items()
    }
    servers = [task for task in spec.tasks if job_of(task) == "ps"] or [STATE_TASK]
    state_servers = {task: address_of[task] for task in servers}
    shared_memory, resumes = spec.transport != "grpc", spec.checkpoint is not None
    return Layout(addresses, state_servers, spec.timeouts.sync, shared_memory, resumes)


def start(spec: Spec, cluster: Layout, task: str, attempt: int) -> Start:
    if task == STATE_TASK:
        alone: Addresses = {job_of(task): [cluster.state_servers[task]]}
        return Start(task, attempt, tf_config(task, alone), None, None)
    if task == KEEPER_TASK and (saves := spec.checkpoint):
        folder = spec.workdir / os.path.expanduser(saves.dir)
        keeper = [
            "python",
            "-m",
            "tfcluster.task.keeper",
            *map(str, (folder, saves.every, saves.keep)),
        ]
        return Start(task, attempt, "", keeper, asdict(parse_python_command(keeper)))
    job = spec.jobs[job_of(task)]
    argv = fill_command(job.command, task, cluster.addresses) if job.command else None
    preload = asdict(parse_python_command(argv)) if argv and job.preload else None
    return Start(task, attempt, tf_config(task, cluster.addresses), argv, preload)
