"""A long run: `python -m tests.rules.fuzz COUNT [FIRST_SEED]`.

Graphs run in a child process, so that a crash or a hang of onnxruntime costs only one of them.
"""

import faulthandler
import multiprocessing
import sys
import traceback
from collections import Counter

from tests.rules.fuzz.trial import check, compose

_PATIENCE = 20  # Seconds for one graph.


def work(seeds, pipe):
    faulthandler.enable()
    for seed in seeds:
        faulthandler.dump_traceback_later(_PATIENCE, exit=True)
        draft = compose(seed)
        pipe.send(str(draft.case()))
        try:
            pipe.send(check(draft))
        except BaseException as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            message = " ".join(f"{type(error).__name__} in {place.name}: {error}".split())
            print(f"FAILED {seed}: {message[:400]}\n    {draft.case()}", flush=True)
            pipe.send({"FAILED"})


def main(count, first=0):
    totals, done = Counter(), 0
    while done < count:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.Process(
            target=work, args=(range(first + done, first + count), theirs)
        )
        child.start()
        theirs.close()
        try:
            while done < count:
                case = "while it was composed"
                case = ours.recv()
                totals.update(ours.recv())
                done += 1
        except EOFError:
            print(f"CRASHED {first + done}\n    {case}", flush=True)
            totals["CRASHED"] += 1
            done += 1
        child.join()
    print(f"{count} graphs: {dict(totals)}")
    return int(totals["FAILED"] + totals["CRASHED"] > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
