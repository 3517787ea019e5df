"""Follow docs/tutorial.md in a new folder: write its files, and run its commands.

python examples/tutorial.py FOLDER
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "tutorial.md"
BOARD_TOOLS = ("make", "arm-none-eabi-gcc", "qemu-system-arm")


def follow(folder: Path) -> None:
    folder.mkdir(parents=True)
    for kind, text in re.findall(
        r"^```(\w+)\n(.*?)^```", PAGE.read_text(), re.DOTALL | re.MULTILINE
    ):
        if kind in ("python", "yaml"):  # its first line is a comment with its name
            (folder / text.split()[1]).write_text(text)
        elif kind == "sh":
            print(f"\n$ {text.strip()}", flush=True)
            if text.startswith("make") and not all(map(shutil.which, BOARD_TOOLS)):
                print(f"Left out: it needs {', '.join(BOARD_TOOLS)}. The tutorial says how.")
            else:
                subprocess.run(["sh", "-ec", text], cwd=folder, check=True)
    print(f"\nOpen {folder / 'small' / 'report.html'}")


if __name__ == "__main__":
    follow(Path(sys.argv[1]))
