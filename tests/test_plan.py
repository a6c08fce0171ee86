"""A plan is plain data: its JSON form loses nothing, and damaged text is a clear error."""

import json
import math
from contextlib import closing

import pytest

from dynshape._compile.compiler import Compiler
from dynshape._config.policy import Policy
from dynshape._config.settings import from_argument
from dynshape._config.state import StateNames
from dynshape._model import load_model
from dynshape._plan import Plan, codec
from dynshape._plan.values import SizeTensor, dtype_named
from dynshape._session.compiling import graph_of
from dynshape._sizes import Point, call, dim
from tests.models import centring
from tests.rules.test_hazards import NAMES, load
from tests.state.decoders import decoder


def text_of(source, dims=None, **keywords):
    with closing(load_model(source)) as model:
        policy = Policy(tuple(from_argument(dims)), **keywords)
        return codec.encode(Compiler(graph_of(model), policy).plan, Plan)


@pytest.mark.parametrize("name", NAMES[3::5])
def test_a_plan_reads_back_as_it_was_written(name):
    model, dims = load(name)
    text = text_of(model.SerializeToString(), dims, merge=True)
    assert codec.encode(codec.decode(text, Plan), Plan) == text


def test_the_plan_of_a_decoder_keeps_its_state():
    plan = codec.decode(text_of(decoder(), {"seq": [1, 8]}, state=StateNames.of("auto")), Plan)
    (stage,) = plan.cases[0].stages
    assert set(plan.state.growing) == set(stage.in_place.memory) != set()


def test_formulas_keep_their_floats_and_share_their_parts():
    size = dim("n")
    for _ in range(12):
        size = call("max", size, 3) + call("min", size, 5)
    elements = (size, math.inf, -0.0, 2.0, call("divide", 1.0, dim("n")))
    text = codec.encode(SizeTensor("x", dtype_named("bfloat16"), (5,), elements), SizeTensor)
    back = codec.decode(text, SizeTensor)
    assert len(text) < 4000 and back.dtype.name == "bfloat16"
    point = Point({"n": 4})
    assert [*map(repr, map(point.scalar, back.elements))] == [
        *map(repr, map(point.scalar, elements))
    ]


@pytest.mark.parametrize(
    "damage",
    [
        lambda plan: plan.update(version=2),
        lambda plan: plan["atoms"].append({"call": "eval", "of": []}),
        lambda plan: plan["data"].update(outputs="y"),
        lambda plan: plan["data"].update(__class__="os.system"),
        lambda plan: plan["data"].pop("cases"),
        lambda plan: plan["data"]["cases"][0]["stages"][0].update(is_static=1),
        lambda plan: plan["data"]["cases"][0]["stages"][0]["inputs"]["x"].update(dtype="f4,f4"),
        lambda plan: plan["data"]["cases"][0]["sizes"].update(seq={"sum": [[1, 99]]}),
    ],
)
def test_a_damaged_plan_is_refused(damage):
    plan = json.loads(text_of(centring()))
    damage(plan)
    with pytest.raises(codec.CodecError, match="The plan cannot be read"):
        codec.decode(json.dumps(plan), Plan)
