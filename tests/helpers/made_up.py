"""Profiles from made-up timestamps."""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import numpy as np

import layerclock
from layerclock import _core
from layerclock._analysis.collector import collector
from layerclock._analysis.journal import Journal
from layerclock._analysis.ledger import Ledger, Tensor
from layerclock._analysis.pauses import Pauses
from layerclock._analysis.snapshot import LayerFacts, take_snapshot
from layerclock._model.records import EXECUTIONS, MODES, Fault, Payer, Signal, run_tag
from layerclock._model.work import Bandwidth, Memory, Peak, Roofline
from layerclock._runtime.activities import Activities

RECORD = _core.read(_core.position())[0].dtype
# A millisecond is 100 MFLOP, 10 MB or 100 launches.
ROOFLINE = Roofline("Abacus", (Peak("float32", 10**11),), (Bandwidth(2**20, 10**10),), 1e-5)


class _Activities(Activities):
    def __init__(self, script):
        self.script = script

    def _record(self, tag):
        self.script.signal(Signal.ACTIVITY, tag, thread_id=0)


class Script:
    """Writes the records of one model. Times are in milliseconds."""

    def __init__(self, paths=("a", "b"), types=None, **settings):
        self.pauses = Pauses()
        self.journal, self.records, self.now = Journal(self.pauses), [], 0
        self.shape, self.execution, self._is_first = (8, 4), "graph", True
        self.activities = _Activities(self)
        self.settings = settings
        self.numbers = {path: number for number, path in enumerate(paths)}
        self.layers = [
            LayerFacts(
                number=number,
                parent=self.numbers.get(path.rpartition("/")[0]),
                name=path.rpartition("/")[2],
                path=path,
                depth=path.count("/") + 1,
                type=types[number] if types else "Dense",
                params=0,
                output_shape=None,
            )
            for path, number in self.numbers.items()
        ]

    def signal(self, signal, tag=0, thread_id=1):
        stamp = (self.journal.channel, signal, tag, thread_id, EXECUTIONS.index(self.execution))
        self._is_first |= signal == Signal.RUN_BEGIN
        self.records.append((self.now, *stamp, *self.device_time()))

    def device_time(self):
        """The time, offset, stream and fault of a record written now."""
        return 0, 0, 0, 0

    def wait(self, milliseconds):
        self.now += round(milliseconds * 1e6)

    def payer(self, what):
        """`what` is a phase, or a pass or "optimizer" and a path."""
        phase, _, path = what.partition(" ")
        parts = path.split("/") if path else []
        layers = tuple(self.numbers["/".join(parts[: i + 1])] for i in range(len(parts)))
        if phase == "optimizer":
            return Payer(phase, updates=layers)
        in_model, starts_call = phase in ("forward", "backward"), phase == "forward" and bool(path)
        return Payer(phase, layers, phase == "backward", in_model, starts_call)

    def spend(self, what, milliseconds, thread_id=1):
        shape, self._is_first = self.shape if self._is_first else None, False
        payer = self.payer(what)._replace(batch_shape=shape)
        self.signal(self.journal.number(payer), thread_id=thread_id)
        self.wait(milliseconds)

    def step(self, costs, mode="train", warm_up=False):
        self.signal(Signal.RUN_BEGIN, run_tag(mode))
        if warm_up:
            self.now += 1  # or it would as well be in the step that has just ended
            self.signal(Signal.WARM_UP)
            self.now -= 1
        for what, milliseconds in costs.items():
            self.spend(what, milliseconds)
        self.signal(Signal.STEP_END, run_tag(mode))
        self.signal(Signal.RUN_END)
        return self

    def weigh(self, weights):
        """By path, a `Memory` or the bytes of trained weights."""
        self.settings["weights"] = {
            self.numbers.get(path): each if isinstance(each, Memory) else Memory(each, each)
            for path, each in weights.items()
        }
        return self

    def count(self, work, saved=None, shape=(8, 4)):
        """As with `costs=True`. A pass has (FLOPs, bytes), maybe with a number of ops.

        FLOPs of None cannot be counted.
        """
        ledger = Ledger()
        for what, (flops, size, *ops) in work.items():
            if (payer := self.payer(what)).starts_call:
                ledger.call(payer.layers[-1])
            ledger.op(payer, [(Tensor(size), size)], [], flops or 0, "float32")
            ledger.op(payer, [], [], repeats=sum(ops) - len(ops))
            if flops is None:
                ledger.cannot_count(payer, "Mystery")
        for path, size in (saved or {}).items():
            ledger.keep(self.payer(f"forward {path}".strip()), Tensor(size))
        self.settings.setdefault("counts", []).append(ledger.close(self.execution, None, shape))
        self.settings.setdefault("roofline_for", lambda profile, dtypes: ROOFLINE)
        return self

    def collect_garbage(self, milliseconds):
        self.pauses.add([(self.now, self.now + round(milliseconds * MS), True)])
        self.wait(milliseconds)

    @contextmanager
    def doing(self, what, untimed_steps=0):
        """`what` is the mode of a trainer's loop, or a task."""
        doing = self.activities
        outer = doing.begin_loop(what) if what in MODES else doing.begin(what, untimed_steps)
        yield
        self.activities.resume(outer)

    def deliver(self, count=None, lost=0):
        batch, self.records = self.records[:count], self.records[count:] if count else []
        self.journal.take(np.array(batch, RECORD), lost)

    def profile(self, mode=None):
        self.deliver()
        return take_snapshot(
            [self.journal], ["CPU"], mode, model="net", layers=self.layers, **self.settings
        )


def profile_of(costs, types=None, steps=5, mode="train", parents=False):
    return script_of(costs, types, steps, mode, parents).profile()


def script_of(costs, types=None, steps=5, mode="train", parents=False):
    paths = dict.fromkeys(what.partition(" ")[2] for what in costs if " " in what)
    if parents:
        paths = dict.fromkeys(each for path in paths for each in (path.split("/")[0], path))
    script = Script(paths, types).step(costs, mode, warm_up=True)
    for _ in range(steps):
        script.step(costs, mode)
    return script


MS = 1_000_000


GPUS = {2: "GPU:0", 3: "GPU:1"}


class GpuScript(Script):
    """Each stream has a clock of its own, and starts its work once that has been queued."""

    def __init__(self):
        super().__init__()
        self.stream, self.fault, self.busy_until = 2, Fault.NONE, dict.fromkeys((0, *GPUS), 0)

    def device_time(self):
        if not self.stream:
            return super().device_time()
        offset = self.stream * 10**12
        return max(self.now, self.busy_until[self.stream]) - offset, offset, self.stream, self.fault

    def launch(self, what, host, device, stream=2):
        self.spend(what, 0)
        self.stream, start = stream, max(self.now, *self.busy_until.values())
        self.busy_until[stream] = start + round(device * MS)
        self.wait(host)

    def profile(self, mode=None):
        with mock.patch.object(collector, "stream_names", GPUS):
            return super().profile(mode)

    def gpu_step(self, *launches, pause=0):
        self.signal(Signal.RUN_BEGIN, run_tag("train"))
        for launch in launches:
            self.launch(*launch)
        self.signal(Signal.STEP_END, run_tag("train"))
        self.signal(Signal.RUN_END)
        self.wait(pause)


def gpu_profile_of(*launches, pause=0):
    script = GpuScript()
    for _ in range(5):
        script.gpu_step(*launches)
        with script.doing("callbacks"):
            script.wait(pause)
        script.journal.batches.add(("train", pause / 1e3, None))
    return script.profile()


def contents(value):
    """Every field of a profile, private ones included."""
    if isinstance(value, layerclock.Lifecycle):
        return value.get_stats(), repr(value)
    if dataclasses.is_dataclass(value):
        return {f.name: contents(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return tuple(map(contents, value)) if isinstance(value, tuple) else value


# Names that mean something to a page, a terminal, a spreadsheet or a plot.
ODD_NAMES = [
    "<img src=x onerror=alert(1)>",
    "[bold red]x",
    "=1+1",
    "@SUM(A1)",
    'a,"b"',
    "$x^$",
    "層 слой",
]
