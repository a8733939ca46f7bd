"""PyTorch on the make-believe GPUs, where a matrix product takes exactly 1 ms.

The streams, the copies and the autograd engine's thread for each GPU are PyTorch's own.
"""

import json
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import combinations

import pytest
import script
import torch
from script import SECOND
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerclock
from layerclock._analysis import steps as cutting
from layerclock._analysis.collector import collector
from layerclock._frameworks.torch.session import sessions

X = torch.ones(8, 4)
PRODUCTS = {"first": (1, 1), "block": (2, 4), "block/a": (1, 2), "block/b": (1, 2), "head": (1, 2)}


@pytest.fixture(autouse=True)
def removed():
    yield
    for model_id in list(sessions):
        sessions.remove(model_id)


def linear(device=0):
    return nn.Linear(4, 4, device=device)


def stack(**parts):
    return nn.Sequential(OrderedDict(parts))


def dense_model(device=0):
    block = stack(a=linear(device), b=linear(device))
    return stack(first=linear(device), block=block, head=linear(device))


def around(module):
    return layerclock.instrument(stack(before=linear(), middle=module, after=linear()))


def train(model, steps=3, device=0):
    x = X.to(device)
    for _ in range(steps):
        model(x).sum().backward()
    return layerclock.report(model) if id(model) in sessions else None


def keep_busy(nanoseconds):
    """Queue a product on the first GPU, and that much more work."""
    x = torch.empty(4, 4, device=0)
    x @ x
    script.Stream.of_last_product().spend(nanoseconds)


def milliseconds(profile, digits=3):
    """The least and the most of all steps must agree."""
    least, most = (
        {
            row.path: tuple(
                round(getattr(each, end) * 1e3, digits) for each in (row.forward, row.backward)
            )
            for row in profile
            if row.forward
        }
        for end in ("min", "max")
    )
    assert least == most
    return most


@pytest.mark.parametrize("device", [0, 1])
def test_rows_hold_the_time_of_their_own_kernels(device):
    profile = train(layerclock.instrument(dense_model(device)), device=device)
    assert milliseconds(profile) == PRODUCTS
    assert (profile.device, profile.clock, profile.dropped) == (f"GPU:{device}", "cuda_events", 0)
    assert profile["head"].forward_host.count == profile.step.count == 2


def test_a_step_has_its_phases():
    model = layerclock.instrument(dense_model())
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1), X.cuda()
    optimizer.register_step_pre_hook(lambda *_: keep_busy(0))
    for _ in range(3):
        with layerclock.step():
            nn.MSELoss()(model(x), x).backward()
            optimizer.step()
    phases = layerclock.report(model).phases
    found = [phases[name].max * 1e3 for name in ("forward", "loss", "backward", "optimizer")]
    assert found == pytest.approx([4, 0, 7, 1], abs=1e-3)


def test_work_is_counted_in_the_engines_threads_and_held_against_the_gpu():
    model = layerclock.instrument(dense_model(device=1), costs=True)
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1, foreach=False), X.to(1)
    for _ in range(3):
        model(x).sum().backward()
        optimizer.step()
    profile, product = layerclock.report(model), 2 * 8 * 4 * 4
    assert milliseconds(profile) == PRODUCTS
    counted = {row.path: (row.forward_flops, row.backward_flops) for row in profile}
    assert counted == {path: (a * product, b * product) for path, (a, b) in PRODUCTS.items()}
    assert profile["block"].saved_bytes == 2 * X.nbytes
    assert profile["head"].optimizer._estimated == 0
    probe = sessions[id(model)].probe(profile)
    assert probe.device == "Fake GPU"
    assert next(probe.products("float32", 8)).amount == 2 * 8**3


def test_compiled_rows_hold_the_time_of_their_own_kernels(monkeypatch, tmp_path):
    """Without a bias these layers are products alone, so Triton has nothing to compile."""
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("torch.utils._triton.triton_hash_with_backend", str)  # it loads the driver
    model = dense_model(device=1)
    for each in model.modules():
        each.bias = None
    model.compile()
    profile = train(layerclock.instrument(model), device=1)
    assert milliseconds(profile) == PRODUCTS
    assert (profile.execution, profile.device) == ("inductor", "GPU:1")


def test_markers_follow_a_side_stream():
    model = layerclock.instrument(dense_model())
    with torch.cuda.stream(torch.cuda.Stream()):
        assert milliseconds(train(model)) == PRODUCTS


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_in_the_backward_pass(reentrant):
    class Checkpointed(nn.Sequential):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    found = milliseconds(train(around(Checkpointed(linear(), nn.Tanh()))))
    assert (found["middle"], found["middle/0"], found["before"]) == ((1, 3), (1, 3), (1, 1))


def test_markers_neither_synchronise_nor_move_tensors():
    def traffic(model):
        kinds = ["synchronise", "copy to host", "copy to device", "stream wait"]
        before = list(map(script.count, kinds))
        train(model)
        return {kind: script.count(kind) - n for kind, n in zip(kinds, before, strict=True)}

    assert traffic(layerclock.instrument(dense_model())) == traffic(dense_model())


@dataclass
class Output:
    hidden: torch.Tensor


class OnSecondGpu(nn.Module):
    def __init__(self, pack=lambda x, y: y):
        super().__init__()
        self.weight, self.pack = nn.Parameter(torch.ones(4, 4, device=1)), pack

    def forward(self, x):
        return self.pack(x, x.to(1) @ self.weight @ self.weight)


class Split(nn.Module):
    def __init__(self, pack=lambda x, y: y, unpack=lambda y: y):
        super().__init__()
        self.before, self.middle, self.after = linear(), OnSecondGpu(pack), linear()
        self.unpack = unpack

    def forward(self, x):
        return self.after(self.unpack(self.middle(self.before(x))).to(0))


SPLIT = {"before": (1, 1), "middle": (2, 4), "after": (1, 2)}


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, y: y, lambda y: y),
        (lambda x, y: (y, None), lambda y: y[0]),
        (lambda x, y: (x, y), lambda y: y[1]),
        (lambda x, y: {"hidden": [y]}, lambda y: y["hidden"][0]),
        (lambda x, y: Output(y), lambda y: y.hidden),
    ],
    ids=["tensor", "tuple", "input first", "dict", "dataclass"],
)
def test_a_module_is_closed_on_the_gpu_that_made_its_output(pack, unpack):
    profile = train(layerclock.instrument(Split(pack, unpack)))
    assert milliseconds(profile, digits=2) == SPLIT
    assert profile.device == "GPU:0+GPU:1"


@pytest.mark.parametrize("speeds", [(1, 1), (1 + 3e-5, 1 - 3e-5), (1 - 3e-5, 1 + 3e-5)])
def test_rows_on_two_gpus_do_not_drift_while_the_host_runs_ahead(speeds):
    model, x = layerclock.instrument(Split()), X.cuda()
    with script.drifting(*speeds):
        for _ in range(100):
            keep_busy(SECOND)
            model(x).sum().backward()
            script.wait(SECOND)
        assert milliseconds(layerclock.report(model), digits=0) == SPLIT


def test_a_part_under_data_parallel_has_all_its_backward_time():
    part = nn.DataParallel(nn.Sequential(*(linear() for _ in range(5))))
    profile = train(around(part), steps=6)
    assert milliseconds(profile, digits=2) == {"before": (1, 1), "middle": (5, 10), "after": (1, 2)}
    assert (profile.step.count, profile.dropped) == (5, 0)


def test_a_module_has_the_backward_time_of_what_its_threads_compute():
    class Threaded(nn.Sequential):
        def forward(self, x):
            return pool.submit(super().forward, x).result()

    with ThreadPoolExecutor(1) as pool:
        profile = train(around(Threaded(linear(), linear())), steps=6)
    assert milliseconds(profile) == {"before": (1, 1), "middle": (2, 4), "after": (1, 2)}
    assert "runs in a worker thread" in profile["middle/0"].note


def test_slices_of_a_busy_gpu_nest_on_one_track(tmp_path):
    model, x = layerclock.instrument(dense_model()), X.cuda()
    with script.drifting(1 + 5e-5):
        train(model)
        keep_busy(2 * SECOND)
        for _ in range(10):
            loss = model(x).sum()
            script.wait(SECOND // 20)
            loss.backward()
            script.wait(SECOND // 20)
        layerclock.report(model).save(tmp_path / "run.trace.json")
    entries = json.loads((tmp_path / "run.trace.json").read_text())["traceEvents"]
    slices = [each for each in entries if each["ph"] == "X"]
    assert len({each["tid"] for each in slices}) == 1
    spans = sorted((each["ts"], -(each["ts"] + each["dur"])) for each in slices)
    for (_, first_end), (start, end) in combinations(spans, 2):
        assert start >= -first_end or -end <= -first_end


def test_steps_that_overlap_on_a_gpu_are_left_out():
    model = layerclock.instrument(dense_model())
    train(model)
    with layerclock.step():
        other = threading.Thread(target=model, args=[X.cuda()])
        other.start(), other.join()
    profile = train(model)
    assert milliseconds(profile) == PRODUCTS
    assert "because another thread's step" in profile.notes[0]


def test_host_time_is_not_shown_when_no_event_can_be_recorded():
    script.fail("cuEventRecord", times=2**62)
    try:
        with pytest.raises(layerclock.LayerclockError, match=r"left out \(3\).*CUDA driver"):
            train(layerclock.instrument(dense_model()))
    finally:
        script.fail("cuEventRecord", times=0)


def test_events_are_freed_only_when_no_framework_uses_them():
    model = layerclock.instrument(dense_model())
    with script.another_framework():
        train(model)
        layerclock.remove(model)
        assert script.count("live events") > 0
    assert script.count("live events") == 0


def test_the_gpu_benchmark_passes_and_would_notice_a_wait(problems_in_part, monkeypatch):
    assert problems_in_part("torch_planted") == []
    monkeypatch.setattr(collector, "collect_if_due", torch.cuda.synchronize)
    assert problems_in_part("torch_planted") == ["PyTorch, waiting: synchronisation was added"]


def test_a_step_that_is_read_in_breaks_keeps_its_figures(monkeypatch):
    monkeypatch.setattr(collector, "read_every", 2)
    monkeypatch.setattr(cutting, "MAX_STEP_RECORDS", 4)
    profile = train(layerclock.instrument(dense_model()))
    assert (milliseconds(profile), profile.dropped, profile.events) == (PRODUCTS, 0, ())


def test_layers_that_are_called_from_outside_are_timed_on_the_gpu():
    model, x = layerclock.instrument(dense_model()), X.to(0)
    for _ in range(3):
        model.forward(x).sum().backward()
    assert milliseconds(layerclock.report(model)) == PRODUCTS


def test_an_optimizer_in_a_gradient_hook_is_no_layers():
    class Multiplying(torch.optim.Optimizer):
        def step(self):
            weight.detach() @ weight.detach()

    model = layerclock.instrument(dense_model())
    optimizer = Multiplying([weight := model.head.weight], {})
    weight.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    profile = train(model)
    assert milliseconds(profile) == PRODUCTS
    assert profile.phases.optimizer.median == pytest.approx(1e-3, rel=1e-3)


def test_a_loop_without_a_step_block_has_its_phases_on_the_gpu():
    model, weight = layerclock.instrument(dense_model()), torch.ones(4, 4, device=0)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: keep_busy(0))
    for x in torch.utils.data.DataLoader(torch.ones(32, 4), 8):
        (model(x.cuda() @ weight) @ weight).sum().backward()
        optimizer.step()
    profile = layerclock.report(model)
    names = ("data", "forward", "loss", "backward", "optimizer")
    found = [profile.phases[name].min * 1e3 for name in names]
    assert (profile.step_kind, found) == ("loop", pytest.approx([1, 4, 2, 7, 1], abs=1e-2))
