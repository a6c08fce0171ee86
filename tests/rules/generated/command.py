"""What the commands for long runs share."""

import argparse

from tests.rules.generated.choices import seeded
from tests.rules.generated.runner import run


def parser(description):
    made = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    made.add_argument("count", type=int, nargs="?", default=1000)
    made.add_argument("--first", type=int, default=0, help="the first seed")
    made.add_argument("--workers", type=int, default=1)
    made.add_argument("--shrink", type=int, default=1, help="how many failures to shrink")
    made.add_argument("--table", action="store_true", help="print the counts of each version")
    made.add_argument("--again", metavar="NAME", help="run one trial, in this process")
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
