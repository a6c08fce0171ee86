"""A list of requests: those that can share runs do, and the rest run in turn."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from dynshape._errors import DynshapeError
from dynshape._serve.branched import Branched
from dynshape._serve.merging.requests import Request
from dynshape._serve.merging.router import Merges
from dynshape._serve.merging.server import Server
from dynshape._serve.routes import Feeds, Route


def answers(
    names: list[str], requests: Sequence[tuple[Route, Feeds]], options: Any
) -> Iterator[list[Any]]:
    """The results of each request, in order. The first that fails raises its error in its turn."""
    merged: dict[Server, dict[int, Request]] = defaultdict(dict)
    for index, (route, feeds) in enumerate(requests):
        if isinstance(route, Branched):
            with suppress(DynshapeError):  # It is raised again in the request's turn.
                route, feeds = route.taken(feeds)
        if isinstance(route, Merges):
            merged[route.server][index] = Request(route.shape, names, feeds, options)
    served: dict[int, Request] = {}
    for server, own in merged.items():
        server.serve(list(own.values()))
        served |= own
    for index, (route, feeds) in enumerate(requests):
        yield served[index].answer() if index in served else route.run(names, feeds, options)
