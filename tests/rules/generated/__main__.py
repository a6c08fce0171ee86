"""A long run. Examples:

python -m tests.rules.generated 100000 --workers 2     nodes of every operator
python -m tests.rules.generated 500 reduce Conv-11     of a family, an operator or a version
python -m tests.rules.generated 50 index --qnn         on QNN; or --openvino, or --webgpu
python -m tests.rules.generated --again Conv-11:123    one trial, in this process
"""

import sys
from functools import partial

from tests.rules.generated.catalogue import chosen
from tests.rules.generated.command import again, long_run, parser
from tests.rules.generated.jobs import NodeJob, ProviderJob, spread
from tests.runtime.kit import OPENVINO, QNN, WEBGPU


def main():
    command = parser(__doc__)
    command.add_argument("names", nargs="*")
    for flag, name in (("--qnn", QNN), ("--openvino", OPENVINO), ("--webgpu", WEBGPU)):
        command.add_argument(flag, dest="provider", action="store_const", const=name)
    args = command.parse_args()
    kind = partial(ProviderJob, provider=args.provider) if args.provider else NodeJob
    if args.again:
        name, seed = args.again.split(":")
        return again(kind(*[each for each in chosen([name]) if str(each) == name], int(seed)))
    if not (versions := chosen(args.names)):
        command.error(f"no generator matches {args.names}")
    return long_run(spread(kind, versions, args.count, args.first), args)


if __name__ == "__main__":
    sys.exit(main())
