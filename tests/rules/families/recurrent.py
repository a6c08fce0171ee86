import numpy as np

from tests.rules.cases import Case, lengths
from tests.rules.generated.catalogue import generates

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_FUNCTIONS = {"RNN": 1, "GRU": 2, "LSTM": 3}


@generates(*_GATES)
def recurrent(g):
    x, layout = g.tensor([None, None, g.choice(1, 2, 3, g.dim())]), g.chance(0.05)
    steps, batch = x.shape[1::-1] if layout else x.shape[:2]
    direction = g.choice(None, "forward", "reverse", "bidirectional")
    sides, hidden = 1 + (direction == "bidirectional"), g.integer(1, 3)
    gates, is_lstm = _GATES[g.op] * hidden, g.op == "LSTM"

    def optional(draw, shape, **how):
        return draw(shape, **how) if g.chance(0.4) else None

    state = [batch, sides, hidden] if layout else [sides, batch, hidden]
    functions = [
        g.choice("Sigmoid", "Tanh", "Relu", "HardSigmoid") for _ in range(sides * _FUNCTIONS[g.op])
    ]
    g.node(
        x,
        g.weights([sides, gates, x.shape[2]], within=(-1, 1)),
        g.weights([sides, gates, hidden], within=(-0.5, 0.5)),
        optional(g.weights, [sides, 2 * gates]),
        optional(g.tensor, [batch], dtype=np.int32, within=(0, steps + g.chance(0.1))),
        optional(g.tensor, state),
        optional(g.tensor, state) if is_lstm else None,
        optional(g.weights, [sides, 3 * hidden]) if is_lstm else None,
        outputs=[g.choice("t", "t", "") for _ in range(g.integer(0, 1 + is_lstm))] + ["t"],
        hidden_size=hidden,
        direction=direction,
        layout=int(layout) or None,
        activations=g.maybe(functions, 0.3),
        activation_alpha=g.maybe([0.3] * len(functions), 0.1),
        activation_beta=g.maybe([0.4] * len(functions), 0.1),
        clip=g.maybe(1.5, 0.2),
    )


def layer(op, direction, own_lengths):
    sides, gates = 1 + (direction == "bidirectional"), 2 * _GATES[op]
    return Case(
        f"float[s,b,3] x, float[{sides},b,2] start" + ", int32[b] n" * own_lengths,
        f"""y, h{", c" * (op == "LSTM")} = {op}<hidden_size=2, direction="{direction}">(
            x, float[{sides},{gates},3], float[{sides},{gates},2], float[{sides},{2 * gates}],
            {"n" if own_lengths else '""'}, start)""",
        values={"n": lengths("s", 1)},
        empty=False,
    )


CASES = [
    *(
        layer(op, direction, own_lengths)
        for op in _GATES
        for direction, own_lengths in (
            ("forward", False),
            ("reverse", False),
            ("bidirectional", False),
            ("bidirectional", True),
        )
    ),
    Case(
        "float[s,b,3] x",
        """y, h = LSTM<hidden_size=2, direction="bidirectional", clip=0.5,
            activations=["Sigmoid","Tanh","Relu","Sigmoid","Relu","Tanh"]>(
            x, float[2,8,3], float[2,8,2], "", "", "", "", float[2,6])""",
        empty=False,
    ),
    Case(
        "float[s,b,3] x",
        'y, h, c = LSTM<hidden_size=2, direction="reverse">(x, float[1,8,3], float[1,8,2])',
        outputs="y, h",
        empty=False,
    ),
    Case("float[s,b,3] x", "LSTM<hidden_size=2>(x, float[1,8,3], float[1,8,2])", empty=False),
    Case(
        "float[s,1,k] x, float[1,6,k] w",
        "y, h = GRU<hidden_size=2>(x, w, float[1,6,2])",
        empty=False,
    ),
    Case(
        "float[s,2,3] x, int32[2] n",
        'y, h = GRU<hidden_size=2>(x, float[1,6,3], float[1,6,2], "", n)',
        values={"n": (1, 8)},
    ),
    Case(
        "float[s,b,3] x, int32[b] n",
        'y, h, c = LSTM<hidden_size=2>(x, float[1,8,3], float[1,8,2], "", n)',
        values={"n": (0, 1)},
        empty=False,
    ),
]
