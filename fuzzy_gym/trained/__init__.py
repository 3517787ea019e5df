"""The agents that ship with the package, named like `afcdrl/CartPole-v1`."""

from pathlib import Path

FOLDER = Path(__file__).parent


def shipped() -> dict[str, Path]:
    return {f"{file.parent.name}/{file.stem}": file for file in sorted(FOLDER.glob("*/*.zip"))}


def locate(name: str | Path) -> Path:
    """The shipped agent of that name, unless a file of the user's has it. Otherwise the path."""
    path = Path(name)
    if path.exists() or Path(f"{path}.zip").exists():
        return path
    return shipped().get(path.as_posix().removesuffix(".zip"), path)
