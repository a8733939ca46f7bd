"""What a part is told, and where it puts what it finds."""

import json
import sys
import time
from collections.abc import Iterator
from typing import Any

from gpu import NO_GPU


class Check:
    def __init__(self, rehearse: bool, seconds: float, findings: str) -> None:
        self.rehearse = rehearse
        self._deadline, self._findings = time.monotonic() + seconds, findings

    def runs_on(self, framework: str, gpu: str | None) -> None:
        """End the part if it needs a GPU and has none."""
        if gpu is None and not self.rehearse:
            print(f"{framework} sees no CUDA GPU.")
            sys.exit(NO_GPU)
        print(f"{framework} on {gpu or 'the CPU'}")
        self.save("machine", {"framework": framework, "gpu": gpu})

    def rounds(self, most: int, share: float) -> Iterator[int]:
        """At least one, and more while they fit into that share of the time left."""
        start = time.monotonic()
        allowed = share * (self._deadline - start)
        for done in range(min(most, 2) if self.rehearse else most):
            if done and (time.monotonic() - start) * (done + 1) / done > allowed:
                return
            yield done

    def save(self, title: str, figures: Any, problem: str | None = None) -> None:
        """At once, so that it outlives a crash. A problem fails the part."""
        problem = problem and f"{title}: {problem}"
        with open(self._findings, "a") as file:
            print(json.dumps({"title": title, "figures": figures, "problem": problem}), file=file)
