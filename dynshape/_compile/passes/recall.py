"""An analysis that an earlier start has made already."""

import hashlib
import logging
from contextlib import suppress

from dynshape._compile.passes.analysis import Analysis, Constraints, analyse
from dynshape._compile.passes.codec import CodecError, decode, encode
from dynshape._compile.passes.signature import Signature
from dynshape._compile.passes.survey import Graph

log = logging.getLogger(__name__)


def recalled(graph: Graph, signature: Signature, constraints: Constraints) -> Analysis:
    """What `analyse` returns, through the graph's archive if it has one."""
    if graph.archive is None or constraints.witness is not None:  # Witnesses have no bound.
        return analyse(graph, signature, constraints)
    question = encode([graph.model.proto, graph.target, signature, constraints])
    key = hashlib.sha256(question.encode()).hexdigest()
    with suppress(CodecError):
        if (text := graph.archive.get(key)) and isinstance(found := decode(text), Analysis):
            return found
    analysis = analyse(graph, signature, constraints)
    try:
        text = encode(analysis)
        analysis = decode(text)  # So this start and the next work from the very same thing.
    except (CodecError, RecursionError) as error:
        log.info("The analysis is not kept: %s", error)
    else:
        graph.archive.put(key, text)
    return analysis
