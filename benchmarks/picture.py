"""The README's picture, from the folder that `compress` wrote for Upkie.

python -m benchmarks.picture FOLDER docs/images/upkie.png
"""

import sys

import numpy as np

from fuzzy_gym.agents import load_agent
from fuzzy_gym.reports import drawing

SIDES = {side: drawing.SIDE_COLORS[side] for side in ("teacher", "student")}
LEFT_WHEEL, RIGHT_WHEEL, PERIOD = 4, 5, 0.02


def draw(folder: str, path: str) -> None:
    agent = load_agent(folder)
    report, certificate = agent.report, agent.report["certificate"]
    with drawing.panels(1, 3, (3.3, 2.3), width_ratios=(2, 3, 2)) as (
        figure,
        (size, drive, earned),
    ):
        nbytes = report["teacher"]["bytes"], report["bytes"]
        bars = size.bar(list(SIDES), nbytes, color=list(SIDES.values()))
        size.bar_label(bars, [f"{count:,} bytes" for count in nbytes])
        size.set(title="Upkie, a wheeled biped", yticks=[], ylim=(0, 1.15 * nbytes[0]))
        size.spines.left.set_visible(False)
        for side, color in SIDES.items():
            track = agent.traces[0]["tracks"][side]
            speed = (track["features"][:, LEFT_WHEEL] - track["features"][:, RIGHT_WHEEL]) / 2
            drive.plot(PERIOD * track["steps"], speed, color=color, label=side, linewidth=1.2)
            returns = np.sort(certificate[f"{side}_returns"])
            earned.plot(returns, color=color, linewidth=4 if side == "teacher" else 1.4)
        drive.set(title="A typical episode", xlabel="seconds", ylabel="wheel speed, rad/s")
        drive.legend()
        earned.set(title=f"{len(returns)} new episodes: {report['verdict'].upper()}", ylim=(0, 500))
        earned.set(xlabel="worst to best", ylabel="return", xticks=[])
        drawing.save(figure, path)


if __name__ == "__main__":
    draw(*sys.argv[1:])
