"""Finding the node at which a padded run first differs."""

import warnings
from collections.abc import Callable

from dynshape._compile.passes import Graph, Signature, Tensor
from dynshape._compile.passes.walk import origin_of
from dynshape._errors import DynshapeError, DynshapeWarning
from dynshape._plan import Policy, make_plan
from dynshape._session import InferenceSession
from dynshape._tools.trials import Feeds, Oracle, compared


def first_difference(
    graph: Graph,
    oracle: Oracle,
    padded: Callable[[bytes], InferenceSession],
    feeds: Feeds,
    tolerance: float | None,
) -> tuple[str | None, str | None]:
    """The name and operator of that node. Both are run again, with every tensor as an output."""
    analysis = make_plan(graph, Signature.of(graph.proto), Policy()).analysis
    facts = {name: x for stage in analysis.statics for name, x in stage.program.facts.items()}
    makers = {
        name: origin_of(node)
        for node in graph.nodes
        for name in node.output
        # Plain padding has no real part of a shape, or of a merged axis, to compare.
        if isinstance(x := facts.get(name), Tensor) and x.value is None
        if not any(axis.factors for axis in x.axes)
    }
    makers |= {
        n: origin_of(node) for node in graph.nodes for n in node.output if n in graph.outputs
    }
    oracle = oracle.watching([*makers])
    if not graph.model.fits_one_file(oracle.proto):
        return None, None
    expected = oracle.answer(feeds)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DynshapeWarning)
        try:
            with padded(graph.model.serialize(oracle.proto)) as session:
                results = session.run([*makers], feeds)
        except DynshapeError:  # The mismatch stands, whatever goes wrong with so many outputs.
            return None, None
    pairs = zip(makers, results, strict=True)
    differing = [name for name, result in pairs if compared(result, expected[name], tolerance)[1]]
    random = oracle.random(feeds, expected, differing)
    origins = (makers[name] for name in differing if name not in random)
    return next(((origin.name, origin.op) for origin in origins), (None, None))
