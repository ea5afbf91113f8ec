"""Recall and false hits of the default hit call, on screens of randomly drawn kinds.

Usage: python -m benchmarks.hit_calls [--first-seed N] [--screens N]
"""

import argparse

import numpy as np

from tests.screen_kinds import score_hit_call


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--screens", type=int, default=300)
    options = parser.parse_args()

    scores = {seed: score_hit_call(seed) for seed in range(options.first_seed, options.first_seed + options.screens)}
    failures = {seed: score for seed, score in scores.items() if score.has_failed}
    for seed, score in failures.items():
        print(
            f"Seed {seed}: {score.obvious_hit_count} of {score.obvious_count} obvious responders found, "
            f"{score.false_hit_count} of {score.hit_count} hits false ({score.description})"
        )
    obvious_recall = np.mean([s.obvious_hit_count / s.obvious_count for s in scores.values() if s.obvious_count])
    recall = np.mean([(s.hit_count - s.false_hit_count) / s.responder_count for s in scores.values()])
    false_fraction = np.mean([s.false_hit_count / max(s.hit_count, 1) for s in scores.values()])
    print(
        f"{len(failures)} of {len(scores)} screens fail. Found: {obvious_recall:.1%} of obvious responders and "
        f"{recall:.1%} of all. False: {false_fraction:.1%} of hits."
    )


if __name__ == "__main__":
    main()
