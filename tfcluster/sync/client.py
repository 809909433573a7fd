"""Puts together the parts that need TensorFlow."""

from tfcluster.sync.bells import Bells
from tfcluster.sync.catalog import Catalog
from tfcluster.sync.deadline import Deadline
from tfcluster.sync.lock import Locks
from tfcluster.sync.relay import RelayTransport
from tfcluster.sync.roll_call import roll_call
from tfcluster.sync.server_carrier import ServerCarrier
from tfcluster.sync.servers import Servers
from tfcluster.sync.stores import Stores
from tfcluster.sync.windows.leases import Windows


class Client:
    def __init__(self, servers: Servers, shared_memory: bool) -> None:
        self.servers = servers
        bells = Bells(self.servers)
        self.carrier = ServerCarrier(self.servers, bells)
        self.locks = Locks(self.servers, bells, self.verify)
        windows = Windows(servers.links, shared_memory)
        self.mover = RelayTransport(servers.timeout)
        self.stores = Stores(servers, self.mover, windows)
        self.catalog = Catalog(self.stores, bells)
        self._verified = False

    def verify(self, deadline: Deadline) -> None:
        """Comes before any use of state that a restart would have lost. Barriers keep none."""
        if not self._verified:
            roll_call(self.servers, deadline)
            self._verified = True
