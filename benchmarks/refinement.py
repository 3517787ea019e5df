"""Natural gradient against CMA-ES, on equal steps, for the table in docs/refinement.md.

python benchmarks/refinement.py cheetah/policy.zip HalfCheetah-v4 --steps 400000
"""

import argparse
import time

import numpy as np

from fuzzy_gym.compression.students.refinement import Refinement
from fuzzy_gym.compression.students.refinement.evolution import Evolution
from fuzzy_gym.compression.students.refinement.gradient import Ascent
from fuzzy_gym.runtime.policy import Policy, load_policy
from fuzzy_gym.tasks.seeds import Seeds
from fuzzy_gym.tasks.task import Task

SEARCHES = {"natural gradient": Ascent, "CMA-ES": Evolution}


def refined(policy: Policy, task: Task, name: str, steps: int, seed: int) -> Policy:
    end = task.steps + steps
    refinement = Refinement(policy, task, None, Seeds("refinement", seed), seed, SEARCHES[name])
    best = next(best for best in refinement if task.steps >= end)
    return [best, *refinement.challenge()][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("policy", help="a saved student with Box actions")
    parser.add_argument("env")
    parser.add_argument("--steps", type=int, default=400_000)
    parser.add_argument("--seeds", type=int, nargs="+", default=[10])
    parser.add_argument("--episodes", type=int, default=100, help="for the returns reported")
    parser.add_argument("--searches", nargs="+", choices=SEARCHES, default=list(SEARCHES))
    args = parser.parse_args()
    policy, unseen = load_policy(args.policy), Seeds("evaluation", 10).take(args.episodes)
    count = sum(numbers.codes.size for numbers in policy.tunable().values())
    with Task(args.env) as task:
        before = task.play(policy, unseen)
        print(f"{count} numbers: {before.returns.mean():.1f}, {before.terminated.sum()} terminated")
        for name in args.searches:
            for seed in args.seeds:
                steps, seconds = task.steps, time.process_time()
                best = refined(policy, task, name, args.steps, seed)
                steps, seconds = task.steps - steps, time.process_time() - seconds
                after = before if best is policy else task.play(best, unseen)
                error = np.std(after.returns - before.returns, ddof=1) / np.sqrt(args.episodes)
                print(
                    f"{name}, seed {seed}: {after.returns.mean():.1f} ± {error:.1f}, "
                    f"{after.terminated.sum()} terminated, {steps:,} steps, {seconds:.0f} CPU s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
