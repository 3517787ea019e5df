"""Telling the user what the search is doing."""


class Progress:
    def __init__(self, verbose: int) -> None:
        self._verbose = verbose

    def say(self, line: str) -> None:
        if self._verbose:
            print(line, flush=True)
