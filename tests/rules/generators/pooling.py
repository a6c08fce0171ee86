from tests.rules.generated.catalogue import generates
from tests.rules.generators.window import image, window


@generates("MaxPool", "AveragePool", "LpPool")
def pool(g):
    x = image(g)
    g.node(x, p=g.choice(None, 1, 2, 3), **window(g, x.rank - 2, below_kernel=True))
