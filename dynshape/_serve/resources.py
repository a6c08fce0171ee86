"""What all the routes of one session share."""

from contextlib import ExitStack

from dynshape._errors import ConfigError
from dynshape._plan import Policy
from dynshape._runtime.compiling import Backend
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
        if policy.while_compiling == "cpu" and not self.fallbacks.allows_cpu:
            raise ConfigError(
                "while_compiling='cpu' runs requests on the CPU, which padding='strict' and "
                "session.disable_cpu_ep_fallback forbid. Call warmup() first instead."
            )
        self.background = Background(self.graphs.load)
        self.on_close = ExitStack()  # For memory that a router holds.

    def close(self) -> None:
        self.background.close()
        self.graphs.pool.close()
        self.on_close.close()
        self.cpu.close()
        self.backend.close()
