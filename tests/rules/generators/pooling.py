from tests.rules.generated.catalogue import generates
from tests.rules.generators.window import image, window


@generates("MaxPool", "AveragePool", "LpPool")
def pool(g):
    x = image(g)
    form = window(g, x.rank - 2, below_kernel=True)
    # Some kernels refuse the negative padding of a stride above the kernel, and others do not.
    g.may_answer_refusals |= "SAME" in (form["auto_pad"] or "")
    g.node(x, p=g.choice(None, 1, 2, 3), **form)
