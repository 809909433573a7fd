"""Puts together the parts that need TensorFlow."""

from collections.abc import Mapping

from tfcluster.peers import Peers
from tfcluster.sync.bells import Bells
from tfcluster.sync.catalog import Catalog
from tfcluster.sync.lock import Locks
from tfcluster.sync.roll_call import roll_call
from tfcluster.sync.server_carrier import ServerCarrier
from tfcluster.sync.servers import Deadline, Servers
from tfcluster.sync.transport import GrpcTransport


class Client:
    def __init__(
        self, addresses: Mapping[str, str], task: str, attempt: int, peers: Peers, timeout: float
    ) -> None:
        self.servers = Servers(addresses, task, attempt, peers, timeout)
        bells = Bells(self.servers)
        self.carrier = ServerCarrier(self.servers, bells)
        self.locks = Locks(self.servers, bells, self.verify)
        self.catalog = Catalog(self.servers, bells, GrpcTransport())
        self._verified = False

    def verify(self, deadline: Deadline) -> None:
        """Comes before any use of state that a restart would have lost. Barriers keep none."""
        if not self._verified:
            roll_call(self.servers, deadline)
            self._verified = True
