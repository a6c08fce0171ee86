"""A long run. Examples:

python -m tests.rules.generated 100000 --workers 2     nodes of every operator
python -m tests.rules.generated 500 reduce Conv-11     of a family, an operator or a version
python -m tests.rules.generated 50 index --qnn         through QNN's compiler
python -m tests.rules.generated --again Conv-11:123    one trial, in this process
"""

import sys

from tests.rules.generated.catalogue import chosen
from tests.rules.generated.command import again, long_run, parser
from tests.rules.generated.jobs import NodeJob, QnnJob, spread


def main():
    command = parser(__doc__)
    command.add_argument("names", nargs="*")
    command.add_argument("--qnn", action="store_true")
    args = command.parse_args()
    kind = QnnJob if args.qnn else NodeJob
    if args.again:
        name, seed = args.again.split(":")
        return again(kind(*[each for each in chosen([name]) if str(each) == name], int(seed)))
    if not (versions := chosen(args.names)):
        command.error(f"no generator matches {args.names}")
    return long_run(spread(kind, versions, args.count, args.first), args)


if __name__ == "__main__":
    sys.exit(main())
