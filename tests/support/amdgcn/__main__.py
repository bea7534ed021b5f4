"""Checks many configs on the emulator. From tests/: python -m support.amdgcn --draws 300"""

import argparse
import re
import sys
from collections import Counter
from itertools import islice

from support.amdgcn import cases
from support.amdgcn.process import CHIPS, CardProcess


def main():
    parser = argparse.ArgumentParser(prog="python -m support.amdgcn", description=__doc__)
    parser.add_argument("--defaults", action="store_true", help="every default and variant")
    parser.add_argument("--draws", type=int, default=0, metavar="N", help="configs of the spaces")
    parser.add_argument("--seed", type=int, default=0, help="of the draws and the order of waves")
    parser.add_argument("--chips", nargs="+", choices=CHIPS, default=list(CHIPS))
    parser.add_argument("--only", default="", metavar="TEXT", help="cases whose line holds this")
    parser.add_argument("--triton", metavar="FOLDER", help="use the Triton that is installed there")
    options = parser.parse_args()

    required = [
        case
        for arch in options.chips * options.defaults
        for case in (*cases.defaults(arch), *cases.variants(arch))
    ]
    drawn = list(islice(cases.draws(options.seed, options.chips), options.draws))
    if not (chosen := [case for case in required + drawn if options.only in str(case)]):
        parser.error("there is nothing to check: give --defaults or --draws, and loosen --only")
    outcomes = Counter()
    with CardProcess(options.triton) as process:
        for case in sorted(chosen, key=lambda case: options.chips.index(case.arch)):
            try:
                error, spills = process.call(case.arch, cases.check, case, seed=options.seed)
                outcome, detail = "passed", f"error {error:.1e}, {spills} spills"
            except Exception as failure:
                # The search drops a config that is too large for LDS, or whose binary is refused.
                is_dropped = re.search("^OutOfResources|LDS in flight", repr(failure))
                is_unfit = is_dropped and not case.is_default
                outcome, detail = "unfit" if is_unfit else "FAILED", repr(failure)[:500]
            outcomes[outcome] += 1
            print(f"{outcome}: {case}: {detail}", flush=True)
    print(", ".join(f"{number} {outcome}" for outcome, number in outcomes.items()))
    return 1 if outcomes["FAILED"] else 0


if __name__ == "__main__":
    sys.exit(main())
