from tests.rules.cases import Case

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
