"""From a spec's `backend` to its agents."""

from tfcluster.backends.agents import Agents
from tfcluster.backends.local import AgentPool, LocalAgents
from tfcluster.backends.remote import RemoteAgents
from tfcluster.backends.slurm import Srun
from tfcluster.backends.ssh import OpenSsh
from tfcluster.spec import Spec


def agents_for(spec: Spec, pool: AgentPool) -> Agents:
    """Starts nothing. Raises SpecError or LaunchError if the back end cannot be used."""
    if spec.backend == "local":
        return LocalAgents(spec, pool)
    connector = OpenSsh(spec) if spec.backend == "ssh" else Srun(spec)
    return RemoteAgents(connector, spec.timeouts.heartbeat)
