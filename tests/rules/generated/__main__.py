"""A long run. Examples:

python -m tests.rules.generated 100000 --workers 2     nodes of every operator
python -m tests.rules.generated 500 reduce Conv-11     of a family, an operator or a version
python -m tests.rules.generated 50 index --qnn         through QNN's compiler
python -m tests.rules.generated --again Conv-11:123    one trial, in this process
"""

import argparse
import sys

from tests.rules.generated.catalogue import chosen
from tests.rules.generated.choices import seeded
from tests.rules.generated.jobs import NodeJob, QnnJob, spread
from tests.rules.generated.runner import run


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("count", type=int, nargs="?", default=1000)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--qnn", action="store_true")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--shrink", type=int, default=1, help="how many failures to shrink")
    parser.add_argument("--table", action="store_true", help="print the counts of each version")
    parser.add_argument("--again", metavar="NAME")
    args = parser.parse_args()
    kind = QnnJob if args.qnn else NodeJob
    if args.again:
        name, seed = args.again.split(":")
        return again(kind(*[each for each in chosen([name]) if str(each) == name], int(seed)))
    if not (versions := chosen(args.names)):
        parser.error(f"no generator matches {args.names}")
    jobs = spread(kind, versions, args.count, args.first)
    report = run(jobs, args.workers, args.shrink, lambda text: print("FAILED", text, flush=True))
    for subject, seen in sorted(report.seen.items(), key=str):
        if args.table or not (seen["answered"] or args.qnn):
            print(subject, dict(seen))
    print(f"{len(jobs)} trials: {dict(report.totals)}")
    return int(bool(report.failures))


def again(job):
    draft = job.draft(seeded(str(job)))
    print(draft, flush=True)
    print(job.check(draft))


if __name__ == "__main__":
    sys.exit(main())
