from tests.padding.families.kit import Case, integers

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def layer(op, direction, own_lengths, outputs=None):
    sides, gates = 1 + (direction == "bidirectional"), 2 * GATES[op]
    outputs = outputs or ["y", "h", "c"][: 2 + (op == "LSTM")]
    return Case(
        f"""(float[s,b,3] x, float[{sides},b,2] start {", int32[b] n" * own_lengths})
        => ({", ".join(outputs)}) {{
            {", ".join(outputs)} = {op}<hidden_size=2, direction="{direction}">(
                x, w, r, bias, {"n" if own_lengths else '""'}, start)
        }}""",
        stored={"w": (sides, gates, 3), "r": (sides, gates, 2), "bias": (sides, 2 * gates)},
        feeds={"n": integers(0, "s")},
    )


CASES = {
    f"{op} {direction}{' with lengths' * own}": layer(op, direction, own)
    for op in GATES
    for direction in ("forward", "reverse", "bidirectional")
    for own in (False, True)
}
CASES["LSTM steps alone"] = layer("LSTM", "forward", False, ["y"])
