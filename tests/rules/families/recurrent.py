from tests.rules.cases import Case

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def lengths(dim, least=0):
    return lambda rng, shape, sizes: rng.integers(min(least, sizes[dim]), sizes[dim] + 1, shape)


def layer(op, direction, own_lengths):
    sides, gates = 1 + (direction == "bidirectional"), 2 * GATES[op]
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
        for op in GATES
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
