"""dynshape beside a dynamic session and beside padding by hand, with the answers checked."""

import argparse

import costs
import streams
import workloads
from tables import print_table

import dynshape

STREAMS = {each.__name__: each for each in (workloads.text, workloads.audio, workloads.images)}
COSTS = {
    each.__name__: each
    for each in (costs.calls, costs.new_shapes, costs.repairs, costs.decoding, costs.tuning)
}


def plot(results, path):
    from matplotlib.figure import Figure

    figure = Figure((8, 2.1 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False)[:, 0]
    for axes, (name, rows) in zip(panels, results.items(), strict=True):
        wrong = [row["error"] > 1e-2 for row in rows]
        labels = [
            row["side"] + " (wrong answers)" * bad for row, bad in zip(rows, wrong, strict=True)
        ]
        colours = ["tab:blue" if "dynshape" in label else "silver" for label in labels]
        bars = axes.barh(labels, [row["ratio"] for row in rows], color=colours)
        axes.bar_label(bars, [f" {row['ratio']} ({row['compiles']})" for row in rows])
        axes.set(title=name)
        axes.margins(x=0.15)
        axes.invert_yaxis()
    panels[-1].set_xlabel("warm time over a dynamic session's (compiles)")
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="the models that architectures.py exported")
    parser.add_argument("--provider", default="CPUExecutionProvider")
    parser.add_argument("--only", nargs="+", choices=[*STREAMS, *COSTS], default=[*STREAMS, *COSTS])
    parser.add_argument("--plot", metavar="IMAGE", help="draw the streams")
    args = parser.parse_args()
    if args.provider.startswith("QNN"):
        print_table("MiniLM on QNN", costs.compiles_only(args.folder, args.provider))
        return
    dynshape.InferenceSession(workloads.minilm(), None, [args.provider]).close()  # Finds a plugin.
    results = {}
    for name in args.only:
        if name in STREAMS:
            work = STREAMS[name](args.folder)
            results[work.name] = streams.measure(work, args.provider)
            print_table(work.name, results[work.name])
        else:
            print_table(name, COSTS[name](args.folder, args.provider))
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    main()
