"""Whether state that stays in place gives what `run` gives when it is handed that state."""

from typing import Any

from dynshape._serve.state.pieces import Cutter
from dynshape._session import InferenceSession
from dynshape._tools.trials import Feeds, compared
from dynshape._tools.trials.oracle import REJECTIONS


def difference_in_stream(
    session: InferenceSession, feeds: Feeds, tolerance: float | None
) -> tuple[str, str] | None:
    """The first output that differs, and how, if the last token of a request comes on its own."""
    if not (state := session._engine.state):
        return None
    cutters = (Cutter(state, dim) for dim in state.token_dims)
    if not (cutter := next((each for each in cutters if each.count(feeds) > 1), None)):
        return None
    names, lengths = [each.name for each in session.get_outputs()], (cutter.count(feeds) - 1, 1)

    def handed(names: list[str], piece: dict[str, Any], options: Any) -> list[Any]:
        return session.run(names, piece | {name: piece[name].copy() for name in state.tensors})

    def streamed(names: list[str], piece: dict[str, Any], options: Any) -> list[Any]:
        return stream.run(names, {name: piece[name] for name in state.fed})

    try:
        *_, expected = cutter.steps(handed, names, feeds, lengths, None)
    except REJECTIONS:  # Not every model takes its tokens one at a time.
        return None
    with session.stream({name: feeds[name] for name in state.tensors}) as stream:
        *_, results = cutter.steps(streamed, names, feeds, lengths, None)
    for name in names:
        if difference := compared(results[name].copy(), expected[name].copy(), tolerance)[1]:
            return name, f"{difference} in a stream"
    return None
