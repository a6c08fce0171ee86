"""What all the routes of one session share."""

from dynshape._plan import Policy
from dynshape._runtime import Backend
from dynshape._serve.background import Background
from dynshape._serve.cpu import CpuSessions
from dynshape._serve.fallbacks import Fallbacks
from dynshape._serve.graphs import Graphs


class Resources:
    def __init__(self, backend: Backend, policy: Policy) -> None:
        self.backend = backend
        self.graphs = Graphs(backend, policy.max_loaded)
        self.cpu = CpuSessions(backend)
        self.fallbacks = Fallbacks(policy.padding == "strict", backend.allows_cpu)
        self.background = Background()

    def close(self) -> None:
        self.background.close()
        self.graphs.pool.close()
        self.cpu.close()
        self.backend.close()
