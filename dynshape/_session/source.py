"""What stands behind a session: where its graphs come from, and how it describes itself."""

from typing import Any, Protocol

from dynshape._plan.plan import Interface
from dynshape._runtime import Job
from dynshape._serve.resources import Source


class SessionSource(Source, Protocol):
    interface: Interface
    providers: list[str]
    provider_options: dict[str, Any]
    session_options: Any

    def link(self, jobs: list[Job]) -> None:
        """Compile these graphs into one binary, from which they are then loaded."""

    def configuration(self) -> dict[str, Any]:
        """The first four arguments of a session like this one, in a form that pickles."""
