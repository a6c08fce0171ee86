from tests.rules.cases import Case
from tests.rules.families.window import image, window
from tests.rules.generated.catalogue import generates


@generates("MaxPool", "AveragePool", "LpPool")
def pool(g):
    x = image(g)
    form = window(g, x.rank - 2, below_kernel=True)
    # Some kernels refuse the negative padding of a stride above the kernel, and others do not.
    g.may_answer_refusals |= "SAME" in (form["auto_pad"] or "")
    g.node(x, p=g.choice(None, 1, 2, 3), **form)


_WINDOWS = [
    "pads=[1,2]",
    "strides=[2], pads=[1,1]",
    "dilations=[2], pads=[2,2]",
    'strides=[2], auto_pad="SAME_UPPER"',
    'strides=[3], auto_pad="SAME_LOWER"',
    'strides=[2], auto_pad="VALID"',
]
_POOLS = [*_WINDOWS, "strides=[2], ceil_mode=1", "strides=[3], pads=[1,1], ceil_mode=1"]
_KERNELS = ["MaxPool<", "LpPool<", "AveragePool<", "AveragePool<count_include_pad=1, "]

CASES = [
    *(
        Case("float[1,2,n] x", f"{k}kernel_shape=[3], {w}>(x)", 19)
        for k in _KERNELS
        for w in _POOLS
    ),
    Case("float[k,2,n,m] x", "y, i = MaxPool<kernel_shape=[2,2], pads=[0,0,1,1]>(x)"),
    Case("float[1,2,n] x", "r = Relu(x); y = MaxPool<kernel_shape=[3], pads=[1,1]>(r)"),
    Case("int8[1,2,n] x", "MaxPool<kernel_shape=[3], pads=[1,1]>(x)"),
    Case(
        "float[1,2,n] x", 'y, i = MaxPool<kernel_shape=[3], strides=[2], auto_pad="SAME_UPPER">(x)'
    ),
    Case("float[k,2,n,m] x", "y, i = MaxPool<kernel_shape=[2,2], storage_order=1>(x)"),
]
