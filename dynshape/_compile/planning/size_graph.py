"""Taking out of a program the steps on sizes that a device would spoil: see `passes.rounding`.

They make up its *size graph*, which the CPU runs on the size inputs. The static graph takes the
results as further inputs, so it has the very numbers that onnxruntime folds into a frozen model.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from onnx import TensorProto
from onnx.helper import np_dtype_to_tensor_dtype

from dynshape._compile.ir.facts import FLOAT64, is_native
from dynshape._compile.ir.program import Body, Step, as_run, live
from dynshape._compile.ir.repairs import for_the_cpu
from dynshape._compile.passes import Graph, Program, Tensor
from dynshape._compile.passes.rounding import spoilt
from dynshape._compile.planning.large_sizes import sparing
from dynshape._compile.planning.off_device import left_to_cpu
from dynshape._sizes import Point, at_bucket, product


def split(
    graph: Graph, program: Program, bucket: Mapping[str, int]
) -> tuple[Program, Program | None]:
    """What is left for the device, and the size graph if there is one."""
    program = sparing(graph, program, bucket)
    results = at_risk(graph, program, bucket)
    # An output passes from the CPU through no node, since even a copy may round or narrow it.
    sizes = {x.name for x in program.size_inputs} | program.merged_sizes
    passed = results.keys() | (sizes if graph.target.narrows else ())
    outputs = program.outputs.items()
    returned = {name: y for name, y in outputs if y.name in passed and isinstance(y, Tensor)}
    if not (results or returned):
        return program, None
    ports = {name: y.but(name=name) for name, y in returned.items()}
    rest = given(replace(program, outputs={**program.outputs, **ports}), results)
    read = {name: y for name, y in results.items() if name in rest.needed}
    rest = replace(rest, inputs={**rest.inputs, **read, **ports})
    if any(y.dtype == FLOAT64 for y in read.values()):  # QNN takes doubles, but not as inputs.
        rest = replace(rest, off_device=rest.off_device | _on_doubles(rest))
    return rest, computing(program, read | returned)


def at_risk(graph: Graph, program: Program, bucket: Mapping[str, int]) -> dict[str, Tensor]:
    """The results of spoilt steps, as far as the rest of the program needs them."""
    if not graph.target.is_inexact:
        return {}
    point, unrounded = Point(bucket), read_by_cpu(graph, program.alone or program)
    results: dict[str, Tensor] = {}
    for step in spoilt(program, graph.weights, bucket, unrounded=unrounded):
        made = [program.tensors.get(name) for name in step.outputs if name]
        arrays = [y for y in made if isinstance(y, Tensor) and is_native(y.dtype)]
        if sum(point(at_bucket(product(y.shape))) > 0 for y in arrays) == len(made):
            results |= {y.name: y for y in arrays}
    needed = given(program, results).needed if results else frozenset()
    return {name: y for name, y in results.items() if name in needed}


def read_by_cpu(graph: Graph, program: Program) -> set[str]:
    """The outputs, and the operands of nodes that the provider refuses or is spared."""
    left = left_to_cpu(graph, program) | {step.origin for step in program.off_device}
    operands = (x for step in program.steps if step.origin in left for x in step.claims.inputs if x)
    return {x.name for x in (*operands, *program.outputs.values())}


def given(program: Program, results: Mapping[str, Tensor]) -> Program:
    """`program` without the steps that lead only to these results, even in its subgraphs."""
    steps = _without_makers(program.steps, results, program.watched)
    return replace(program, facts={**results, **program.facts}).with_steps(steps)


def computing(program: Program, results: Mapping[str, Tensor]) -> Program:
    """The part of `program` that makes these results from all its size inputs."""
    inputs = {name: x for name, x in program.inputs.items() if name in program.merged_sizes}
    steps, _ = live([*as_run(program.steps)], (y.name for y in results.values()))
    inner = {each for step in steps for body in step.bodies for each in as_run(body.steps)}
    part = replace(program, inputs=inputs, outputs=results, watched=())
    always, own = {*program.steps}, (step for step in steps if step not in inner)
    safe = (each for step in own for each in ([step] if step in always else _unfailing(step)))
    return part.with_steps([*map(for_the_cpu, safe)])


def _unfailing(step: Step) -> Iterator[Step]:
    """A step of a branch that may not be taken. An integer divisor of 0, which can crash, is 1."""
    x = step.facts[0] if step.op in ("Div", "Mod") else None
    if isinstance(x, Tensor) and not x.is_float:
        (a, b), kind = step.inputs, np_dtype_to_tensor_dtype(x.dtype)
        is_set, is_zero, extra, divisor = (f"{step.outputs[0]}~divisor{n}" for n in range(4))
        for op, inputs, y, form in (
            ("Cast", [b], is_set, {"to": TensorProto.BOOL}),
            ("Not", [is_set], is_zero, {}),
            ("Cast", [is_zero], extra, {"to": kind}),
            ("Add", [b, extra], divisor, {}),
        ):
            yield replace(step, op=op, inputs=inputs, outputs=[y], attributes=form)
        step = replace(step, inputs=[a, divisor])
    yield step


def _on_doubles(program: Program) -> frozenset[Step]:
    facts = program.tensors.items()
    doubles = {name for name, x in facts if isinstance(x, Tensor) and x.dtype == FLOAT64}
    return frozenset(step for step in program.steps if doubles & {*step.inputs, *step.outputs})


def _without_makers(
    steps: Iterable[Step], names: Collection[str], watched: Collection[str]
) -> list[Step]:
    def pruned(body: Body) -> Body:
        wanted = [*(y.name for y in body.outputs), *watched]
        return replace(body, steps=live(_without_makers(body.steps, names, watched), wanted)[0])

    kept = []
    for step in (each for each in steps if not any(name in names for name in each.outputs)):
        bodies = {key: pruned(x) for key, x in step.attributes.items() if isinstance(x, Body)}
        kept.append(replace(step, attributes={**step.attributes, **bodies}) if bodies else step)
    return kept
