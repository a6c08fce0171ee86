from tests.rules.cases import Case
from tests.rules.generated.catalogue import generates


def factors(g, dtypes=(None, None)):
    """Two tensors that MatMul takes."""
    a = g.tensor(dtype=dtypes[0], rank=(1, 4))
    shape = [*g.broadcasting(a.shape[:-2]), a.shape[-1], g.size()]
    return a, g.choice(g.tensor, g.weights)(a.shape[-1:] if g.chance(0.15) else shape, dtypes[1])


@generates("MatMul")
def matmul(g):
    a, b = factors(g)
    g.node(g.add("Softmax", a, axis=a.rank - 1) if a.dtype.kind == "f" and g.chance(0.3) else a, b)


@generates("Gemm")
def gemm(g):
    a, turn_a, turn_b, width = g.tensor([None, None]), g.integer(0, 1), g.integer(0, 1), g.size()
    b = g.choice(g.tensor, g.weights)([a.shape[1 - turn_a], width][:: -1 if turn_b else 1])
    has_c = g.version < 11 or g.chance()
    c = g.weights(g.broadcasting([a.shape[turn_a], width])) if has_c else None
    g.node(a, b, c, transA=turn_a, transB=turn_b)


@generates("Einsum")
def einsum(g):
    first = g.tensor(rank=(1, 3))
    sizes = dict(zip(g.sample("abcAB", first.rank), first.shape, strict=True))
    terms, operands, dots = ["".join(sizes)], [first], "..." * g.chance(0.3)
    sizes["z"] = g.size()
    for _ in range(g.integer(0, 2)):
        terms.append("".join(g.choice(*sizes) for _ in range(g.integer(1, 3))))  # May repeat one.
        batch = [g.choice(1, g.dim())] if dots else []
        operands.append(g.tensor([*batch, *(sizes[label] for label in terms[-1])]))
    labels = sorted(set("".join(terms)))
    kept = "".join(g.sample(labels, g.integer(0, len(labels))))
    equation = ",".join(dots + term for term in terms) + f"->{dots}{kept}" * g.chance(0.7)
    g.node(*operands, equation=equation)


CASES = [
    Case("float[n,3] x", "MatMul(x, float[3,2])"),
    Case("float[n,m] a, float[m,k] b", "MatMul(a, b)"),
    Case("float[n] a, float[2,n,m] b", "MatMul(a, b)"),
    Case("float[k,n,m] a, float[m] b", "MatMul(a, b)"),
    Case("int32[n,m] a, int32[m,2] b", "MatMul(a, b)"),
    Case("float[n,m] a, float[m,2] b", "p = Softmax(a); e = Exp(b); y = MatMul(p, e)"),
    Case("float[n,m] a, float[n,k] b, float[k] c", "Gemm<transA=1, alpha=0.5>(a, b, c)"),
    Case("float[n,m] a, float[k,m] b, float[n,1] c", "Gemm<transB=1, beta=2.0>(a, b, c)"),
    Case("float[k,n,m] a, float[k,m,2] b", 'Einsum<equation="bij,bjk->bik">(a, b)'),
    Case("float[k,n,m] a, float[m] b", 'Einsum<equation="...j,j">(a, b)'),
    Case("float[n,2] a", 't = Transpose(a); s = MatMul(a, t); y = Einsum<equation="ii">(s)'),
]
