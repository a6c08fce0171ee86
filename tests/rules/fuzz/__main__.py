"""A long run of random graphs. Examples:

python -m tests.rules.fuzz 20000 --workers 2
python -m tests.rules.fuzz --again graph:123
"""

import sys

from tests.rules.fuzz.jobs import GraphJob
from tests.rules.generated.command import again, long_run, parser


def main():
    args = parser(__doc__).parse_args()
    if args.again:
        return again(GraphJob(int(args.again.rpartition(":")[2])))
    return long_run([GraphJob(args.first + index) for index in range(args.count)], args)


if __name__ == "__main__":
    sys.exit(main())
