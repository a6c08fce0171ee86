"""A long run. Examples:

python -m tests.rules.generated 100000 --workers 2     nodes of every operator
python -m tests.rules.generated 500 reduce Conv-11     of a family, an operator or a version
python -m tests.rules.generated 20000 graph            random graphs of several nodes
python -m tests.rules.generated 500 network decoder    models of these kinds, in every way
python -m tests.rules.generated 4000 models            of all kinds
python -m tests.rules.generated 50 index --qnn         on QNN; or --openvino, or --webgpu
python -m tests.rules.generated --again Conv-11:123    one trial, in this process
"""

import argparse
import sys
from functools import partial

from tests.rules.generated.catalogue import chosen
from tests.rules.generated.choices import seeded
from tests.rules.generated.jobs import KINDS, GraphJob, ModelJob, NodeJob, ProviderJob, spread
from tests.rules.generated.runner import run
from tests.runtime.kit import CPU, OPENVINO, QNN, WEBGPU


def parser():
    made = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    made.add_argument("count", type=int, nargs="?", default=1000)
    made.add_argument("names", nargs="*")
    made.add_argument("--first", type=int, default=0, help="the first seed")
    made.add_argument("--workers", type=int, default=1)
    made.add_argument("--shrink", type=int, default=1, help="how many failures to shrink")
    made.add_argument("--table", action="store_true", help="print the counts of each version")
    made.add_argument("--again", metavar="NAME", help="run one trial, in this process")
    for flag, name in (("--qnn", QNN), ("--openvino", OPENVINO), ("--webgpu", WEBGPU)):
        made.add_argument(flag, dest="provider", action="store_const", const=name)
    return made


def long_run(jobs, args):
    report = run(jobs, args.workers, args.shrink, lambda text: print("FAILED", text, flush=True))
    for subject, seen in sorted(report.seen.items(), key=str) if args.table else ():
        print(subject, dict(seen))
    print(f"{report.count} trials: {dict(sorted(report.totals.items()))}")
    return int(bool(report.failures))


def again(job):
    draft = job.draft(seeded(str(job)))
    print(draft, flush=True)
    print(job.check(draft))


def main():
    command = parser()
    args = command.parse_args()
    kind = partial(ProviderJob, provider=args.provider) if args.provider else NodeJob
    if args.again:
        name, seed = args.again.split(":")
        if name == "graph":
            return again(GraphJob(int(seed)))
        if name in KINDS:
            return again(ModelJob(name, int(seed), args.provider or CPU))
        return again(kind(*[each for each in chosen([name]) if str(each) == name], int(seed)))
    if args.names == ["graph"]:
        return long_run([GraphJob(args.first + index) for index in range(args.count)], args)
    if kinds := [name for name in KINDS if {name, "models"} & {*args.names}]:
        seeds = range(args.first, args.first + -(-args.count // len(kinds)))
        provider = args.provider or CPU
        return long_run([ModelJob(name, seed, provider) for seed in seeds for name in kinds], args)
    if not (versions := chosen(args.names)):
        command.error(f"no generator matches {args.names}")
    return long_run(spread(kind, versions, args.count, args.first), args)


if __name__ == "__main__":
    sys.exit(main())
