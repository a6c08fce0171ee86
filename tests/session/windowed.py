"""Random networks that are made of windows, and perhaps statistics, for requests in tiles."""

from dynshape._runtime import VERSION
from tests.rules.cases import Case

_CHANNELS = 2


class Network:
    """Every layer takes and gives [batch, 2, *space], with `rank` axes of space."""

    def __init__(self, rng, rank):
        self.rng, self.rank, self.nodes = rng, rank, []
        self.dims = ["h", "w"][:rank]
        self.inputs = {"x": ",".join(["b", str(_CHANNELS), *self.dims])}

    def case(self, statistics=0):
        """With this many layers that take statistics of the whole request."""
        layers = [self.conv, self.conv, self.transposed, self.pool, self.resize, self.pad]
        layers += [self.crop, self.residual, self.skip, self.shuffle, self.unshuffle, self.gate]
        x, outputs = self.second_input("x") if self.rng.random() < 0.3 else "x", []
        for _ in range(self.rng.randint(1, 4)):
            x = self.rng.choice(layers)(x)
            if statistics:
                x, statistics = self.rng.choice([self.summed, self.normed])(x), statistics - 1
            outputs += [x] * (self.rng.random() < 0.2)
        inputs = ", ".join(f"float[{shape}] {name}" for name, shape in self.inputs.items())
        return Case(inputs, "; ".join(self.nodes), 19, outputs=",".join({*outputs, x}))

    def add(self, text):
        self.nodes.append(f"t{len(self.nodes)} = {text}")
        return f"t{len(self.nodes) - 1}"

    def each(self, *options):
        return [self.rng.choice(options) for _ in range(self.rank)]

    def weights(self, kernel, outputs=_CHANNELS, inputs=_CHANNELS):
        return f"float{[outputs, inputs, *kernel]}, float[{outputs}]"

    def placed(self, kernel, strides=(1, 1, 2, 3)):
        form = f"strides={self.each(*strides)}"
        if self.rng.random() < 0.35:
            return f'{form}, auto_pad="{self.rng.choice(["SAME_UPPER", "SAME_LOWER"])}"'
        pads = [self.rng.randrange(taps) for taps in kernel * 2]
        return f"{form}, pads={pads}, dilations={self.each(1, 1, 2)}"

    def conv(self, x):
        kernel = self.each(1, 2, 3, 3, 4)
        return self.add(
            f"Tanh({self.add(f'Conv<{self.placed(kernel)}>({x}, {self.weights(kernel)})')})"
        )

    def keeping(self, x, outputs=_CHANNELS, inputs=_CHANNELS):
        """A convolution that keeps the size. It may be causal."""
        befores = self.each(0, 1, 1, 2)
        pads = [*befores, *(2 - n for n in befores)]
        return self.add(f"Conv<pads={pads}>({x}, {self.weights([3] * self.rank, outputs, inputs)})")

    def transposed(self, x):
        kernel = self.each(1, 2, 3, 4)
        return self.add(f"ConvTranspose<{self.placed(kernel)}>({x}, {self.weights(kernel)})")

    def pool(self, x):
        kernel, kind = self.each(2, 3), self.rng.choice(["MaxPool", "AveragePool", "LpPool"])
        form = f"{self.placed(kernel, (1, 2, 2))}, ceil_mode={self.rng.randrange(2)}"
        form += f", count_include_pad={self.rng.randrange(2)}" * (kind == "AveragePool")
        return self.add(f"{kind}<kernel_shape={kernel}, {form}>({x})")

    def resize(self, x):
        smooth = ['mode="linear"', 'mode="cubic"', 'mode="linear", antialias=1']
        nearest = [f'nearest_mode="{way}"' for way in ("floor", "ceil", "round_prefer_floor")]
        mode = self.rng.choice(nearest + smooth * (self.rank == 2))
        mapping = self.rng.choice(["half_pixel", "asymmetric", "pytorch_half_pixel"])
        scales = [1.0, 1.0, *self.each(2.0, 2.0, 0.5, 1.5, 3.0, 0.75)]
        form = f'{mode}, coordinate_transformation_mode="{mapping}"'
        return self.add(f'Resize<{form}>({x}, "", {scales})')

    def pad(self, x):
        mode = self.rng.choice(["constant", "reflect", "edge"])
        if mode == "reflect" and VERSION < (1, 32):
            mode = "edge"  # Older kernels read stray memory to reflect more than the axis has.
        pads = [0, 0, *self.each(0, 1, 3), 0, 0, *self.each(0, 1, 2)]
        return self.add(f'Pad<mode="{mode}">({x}, {pads}, 0.5)')

    def crop(self, x):
        starts, ends, steps = self.each(0, 1, 2), self.each(-1, -2, 2**62), self.each(1, 1, 2)
        return self.add(f"Slice({x}, {starts}, {ends}, {[2, 3][: self.rank]}, {steps})")

    def residual(self, x):
        return self.add(f"Add({x}, {self.keeping(x)})")

    def gate(self, x):
        wide = self.keeping(x, 2 * _CHANNELS)
        self.nodes.append(f"{wide}a, {wide}b = Split<axis=1, num_outputs=2>({wide})")
        return self.add(f"Mul({wide}a, {self.add(f'Sigmoid({wide}b)')})")

    def skip(self, x):
        """Down, up again, and cropped to the size of the skip connection, as in a U-Net."""
        two, axes = [2] * self.rank, [2, 3][: self.rank]
        low = self.keeping(
            self.add(f"MaxPool<kernel_shape={two}, strides={two}, ceil_mode=1>({x})")
        )
        high = self.add(f"ConvTranspose<strides={two}>({low}, {self.weights(two)})")
        size = self.add(f"Shape<start=2>({x})")
        high = self.add(f"Slice({high}, {[0] * self.rank}, {size}, {axes})")
        return self.keeping(self.add(f"Concat<axis=1>({x}, {high})"), inputs=2 * _CHANNELS)

    def shuffle(self, x):
        wide = self.keeping(x, _CHANNELS * 2**self.rank)
        if self.rank == 2 and self.rng.random() < 0.5:
            return self.add(f"DepthToSpace<blocksize=2>({wide})")
        size = self.add(f"Shape<start=2>({x})")
        split = self.add(f"Concat<axis=0>({[-1, _CHANNELS, *[2] * self.rank]}, {size})")
        order = [0, 1, 3, 2] if self.rank == 1 else [0, 1, 4, 2, 5, 3]
        moved = self.add(f"Transpose<perm={order}>({self.add(f'Reshape({wide}, {split})')})")
        joined = self.add(f"Concat<axis=0>([0, 0], {self.add(f'Mul({size}, 2)')})")
        return self.add(f"Reshape({moved}, {joined})")

    def unshuffle(self, x):
        """Padded to an even size first, so that the amount depends on the size."""
        odd = self.add(f"Mod({self.add(f'Shape<start=2>({x})')}, 2)")
        pads = self.add(f"Concat<axis=0>({[0] * (self.rank + 4)}, {odd})")
        even = self.add(f"Pad({x}, {pads})")
        if self.rank == 2:
            return self.keeping(
                self.add(f"SpaceToDepth<blocksize=2>({even})"), inputs=4 * _CHANNELS
            )
        pairs = self.add(f"Reshape({even}, [0, 0, -1, 2])")
        return self.add(f"ReduceMax<keepdims=0>({pairs}, [3])")

    def summed(self, x):
        op = self.rng.choice(["ReduceMean", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum"])
        axes = self.rng.sample(range(self.rank + 2), self.rng.randint(1, self.rank + 1))
        total = self.add(f"{op}({x}, {sorted({*axes, self.rng.randint(2, self.rank + 1)})})")
        scaled = self.add(f"Mul({total}, {0.001 if op == 'ReduceSum' else 0.5})")
        return self.add(f"Sub({x}, {scaled})")

    def normed(self, x):
        if self.rng.random() < 0.5:
            return self.add(f"InstanceNormalization<epsilon=0.1>({x}, float[2], float[2])")
        group = self.add(f"Reshape({x}, [0, 1, -1])")
        group = self.add(f"InstanceNormalization<epsilon=0.1>({group}, float[1], float[1])")
        shape = self.add(f"Shape({x})")
        return self.add(f"Add({x}, {self.add(f'Reshape({group}, {shape})')})")

    def second_input(self, x):
        """One at twice the scale, whose dims follow the first one's."""
        self.inputs["fine"] = ",".join(["b", str(_CHANNELS), *(f"{n}2" for n in self.dims)])
        two = [2] * self.rank
        high = self.add(f"ConvTranspose<strides={two}>({x}, {self.weights(two)})")
        return self.add(f"Add({high}, fine)")
