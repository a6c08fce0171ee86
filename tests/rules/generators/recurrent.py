import numpy as np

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
