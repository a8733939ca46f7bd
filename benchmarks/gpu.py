"""Check layerclock on a real GPU, with whichever of PyTorch, JAX and TensorFlow are installed.

It needs no network, and builds layerclock from this checkout if none is installed. Each part runs
in a process of its own, under a time limit, so one that fails or hangs does not stop the others.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
BUILD_SECONDS = 50
NO_GPU = 77  # the exit status of a part whose framework sees none


class Part(NamedTuple):
    library: str
    function: str  # in `gpu_parts/`
    seconds: int  # what it leaves unused goes to later parts


# With the build, the limits of PyTorch and JAX add up to less than 10 minutes.
PARTS = {
    "torch-planted": Part("torch", "torch_planted:run", 40),
    "torch-weights": Part("torch", "torch_weights:run", 45),
    "torch-rows": Part("torch", "torch_rows:run", 55),
    "jax-planted": Part("jax", "jax_planted:run", 35),
    "jax-transformer": Part("jax", "jax_transformer:run", 50),
    "torch-tests": Part("torch", "device_tests:run_pytorch", 50),
    "torch-overhead-resnet": Part("torch", "torch_overhead:run_resnet", 80),
    "torch-overhead-transformer": Part("torch", "torch_overhead:run_transformer", 80),
    "torch-compiled": Part("torch", "torch_compiled:run", 110),
    "tensorflow-planted": Part("tensorflow", "tensorflow_planted:run", 150),
    "tensorflow-weights": Part("tensorflow", "tensorflow_training:run_weights", 150),
    "tensorflow-tests": Part("tensorflow", "device_tests:run_tensorflow", 120),
    "tensorflow-overhead": Part("tensorflow", "tensorflow_training:run_overhead", 360),
}


class Runner:
    def __init__(self, out: Path, scratch: Path, rehearse: bool) -> None:
        self.out, self.scratch, self.rehearse = out, scratch, rehearse
        self.results: dict[str, dict[str, Any]] = {}
        self._deadline = time.monotonic()  # of the last part
        self._environment = os.environ | {"PYTHONUNBUFFERED": "1", "TF_CPP_MIN_LOG_LEVEL": "2"}
        if rehearse:
            self._environment |= {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
        self._import_from(HERE)
        out.mkdir(parents=True, exist_ok=True)
        (out / "gpu.txt").write_text("")

    def say(self, line: str) -> None:
        print(line, flush=True)
        with open(self.out / "gpu.txt", "a") as log:
            print(line, file=log)

    def build(self) -> bool:
        if found := find_spec("layerclock"):
            self.say(f"Using the installed layerclock, in {Path(found.origin or '').parent}")
            self._deadline += BUILD_SECONDS
            return True
        self.say("== Building layerclock, with scikit-build-core, pybind11 and CMake")
        self._environment["LAYERCLOCK_TENSORFLOW"] = "OFF"  # TensorFlow's op is built on first use
        pip = ["-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps", "--no-index"]
        self._deadline += BUILD_SECONDS
        target = self.scratch / "site"
        status = self._run([*pip, "--target", str(target), str(HERE.parent)], seconds=300)
        self._import_from(target)
        return status == 0

    def run(self, name: str, part: Part, package: str = "gpu_parts") -> None:
        self.say(f"\n== {name}")
        start, findings = time.monotonic(), self.scratch / f"{name}.jsonl"
        findings.touch()
        # A rehearsal may share two slow cores, and its timings are not judged.
        self._deadline = max(self._deadline, start) + part.seconds * (4 if self.rehearse else 1)
        seconds = self._deadline - start
        settings = {"rehearse": self.rehearse, "seconds": seconds, "findings": str(findings)}
        function = f"{package}.{part.function}"
        status = self._run(["-m", "gpu_parts", function, json.dumps(settings)], seconds)
        found = [json.loads(line) for line in findings.read_text().splitlines()]
        problems = [each["problem"] for each in found if each["problem"]]
        if status is None:
            problems.append(f"it was stopped after {seconds:.0f} s")
        elif status not in (0, NO_GPU):
            problems.append(f"it ended with status {status}")
        self.results[name] = {
            "status": "failed" if problems else "no GPU" if status == NO_GPU else "passed",
            "problems": problems,
            "seconds": round(time.monotonic() - start, 1),
            "findings": found,
        }
        saved = {"rehearsal": self.rehearse, "parts": self.results}
        (self.out / "gpu.json").write_text(json.dumps(saved, indent=1))

    def summarise(self) -> bool:
        self.say("\n== Summary" + (" of a rehearsal: its timings mean nothing" * self.rehearse))
        for name, result in self.results.items():
            self.say(f"{name:28}{result['seconds']:5.0f} s  {result['status']}")
            for problem in result["problems"]:
                self.say(f"  {problem}")
        self.say(f"Saved as gpu.txt and gpu.json in {self.out}")
        statuses = {result["status"] for result in self.results.values()}
        if statuses == {"no GPU"}:
            self.say("No framework sees a CUDA GPU. To run all parts on the CPU, add --rehearse.")
        return "passed" in statuses and "failed" not in statuses

    def _import_from(self, folder: Path) -> None:
        earlier = self._environment.get("PYTHONPATH")
        self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), earlier]))

    def _run(self, arguments: list[str], seconds: float) -> int | None:
        """Python's exit status, or None if it ran out of time."""
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env=self._environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,  # so that its children can be stopped with it
        )
        echo = threading.Thread(target=self._echo, args=[process.stdout], daemon=True)
        echo.start()
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            echo.join(1)

    def _echo(self, lines: Any) -> None:
        for line in lines:
            self.say(line.rstrip())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run small, on the CPU")
    parser.add_argument(
        "--out", type=Path, default=HERE.parent / "build/gpu", help="the folder for the results"
    )
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help=", ".join(PARTS)
    )
    options = parser.parse_args()
    parts = {name: PARTS[name] for name in options.only if find_spec(PARTS[name].library)}
    if not parts:
        libraries = sorted({PARTS[name].library for name in options.only})
        sys.exit(f"There is nothing to check. Install {' or '.join(libraries)}.")
    with tempfile.TemporaryDirectory() as scratch:
        runner = Runner(options.out, Path(scratch), options.rehearse)
        if not runner.build():
            sys.exit("The build failed. Install what it names above, or layerclock itself.")
        for name, part in parts.items():
            runner.run(name, part)
        sys.exit(not runner.summarise())


if __name__ == "__main__":
    main()
