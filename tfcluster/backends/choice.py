"""From a spec's `backend` to its agents."""

from collections.abc import Callable

from tfcluster.backends.agents import Agents
from tfcluster.backends.local import AgentPool, LocalAgents
from tfcluster.backends.remote import Connector, RemoteAgents
from tfcluster.backends.slurm import Srun
from tfcluster.backends.ssh import OpenSsh
from tfcluster.spec import Spec

_CONNECTORS: dict[str, Callable[[Spec], Connector]] = {"ssh": OpenSsh, "slurm": Srun}


def agents_for(spec: Spec, pool: AgentPool) -> Agents:
    """Starts nothing. Raises SpecError or LaunchError if the back end cannot be used."""
    if spec.backend == "local":
        return LocalAgents(spec, pool)
    return RemoteAgents(_CONNECTORS[spec.backend](spec), spec.timeouts.heartbeat)
