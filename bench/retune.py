"""Whether two tunings of the same shapes pick equally good configs. It needs a GPU.

    python bench/retune.py FIRST_HOME SECOND_HOME

Stored times come from different random inputs, so each pair of winners is raced on the same ones.
"""

import argparse
from pathlib import Path
from statistics import geometric_mean, median

import torch

from tuner.core import registry
from tuner.core.home import Home
from tuner.db import Store
from tuner.worker.harness import Harness


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("homes", type=Path, nargs=2)
    first, second = (
        {winner.key: winner.config for winner in Store(Home(path)).results.winners()}
        for path in parser.parse_args().homes
    )
    ratios = []
    for key in sorted(
        first.keys() & second.keys(), key=lambda key: (key.kernel, *key.bucket.values())
    ):
        if first[key] == second[key]:
            ratios.append(1.0)
            print(f"{key}: the same config")
            continue
        harness = Harness(registry.of(key), key.bucket, "cuda")
        before, after = map(median, harness.race([first[key], second[key]]))
        ratios.append(after / before)
        print(f"{key}: {before:.1f} us, then {after:.1f} us: {ratios[-1]:.3f}")
    print(
        f"second over first in {len(ratios)} shapes: geometric mean {geometric_mean(ratios):.3f}, "
        f"from {min(ratios):.3f} to {max(ratios):.3f}"
    )


if __name__ == "__main__":
    main()
