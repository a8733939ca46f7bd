"""PyTorch modules: who pays for which work, and that nothing else changes."""

import copy
import io
import itertools
import pickle
import runpy
import subprocess
import sys
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import layerclock
from layerclock import LayerclockError, _core
from layerclock._frameworks.torch import backward, private_torch, tracker
from layerclock._frameworks.torch.compiled import private_dynamo
from layerclock._frameworks.torch.session import sessions

X = torch.randn(8, 4)


def stack(**modules):
    return nn.Sequential(OrderedDict(modules))


def nested():
    block = stack(inner=nn.Linear(4, 4), relu=nn.ReLU(inplace=True))
    return stack(first=nn.Linear(4, 4), block=block, head=nn.Linear(4, 1))


def train(model, steps=3, x=X):
    for _ in range(steps):
        model(x).square().mean().backward()


def steps(profile):
    return profile.step.count + (0 if profile._only_warmup else profile.warmup)


class Spy:
    """Ops that note, as they run, whom the latest record of the model charges."""

    def __init__(self):
        self.seen = {}

    def __call__(self, x, name):
        spy = self

        class Noting(torch.autograd.Function):
            @staticmethod
            def forward(_, x):
                spy.note(name)
                return x.clone()

            @staticmethod
            def backward(_, gradient):
                spy.note(f"{name}'")
                return spy(gradient, f"{name}''") if gradient.requires_grad else gradient

        return Noting.apply(x)

    def watch(self, model, **settings):
        self.session = sessions[id(layerclock.instrument(model, **settings))]
        self.start = _core.position()
        return model

    def note(self, name):
        records = _core.read(self.start)[0]
        payers = records["code"][records["channel"] == self.session.journal.channel]
        payer = None
        if len(payers) and payers[-1] >= 0:
            payer, paths = self.session.journal.payers[payers[-1]], self.session.tree.timed_paths()
            payer = " ".join([payer.phase, *(paths[layer] for layer in payer.layers[-1:])])
        self.seen.setdefault(name, set()).add(payer)

    def payers(self):
        return {
            name: next(iter(each)) if len(each) == 1 else each for name, each in self.seen.items()
        }


class Spied(nn.Module):
    def __init__(self, spy, name):
        super().__init__()
        self.spy, self.name, self.weight = spy, name, nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.spy(x * self.spy(self.weight, f"{self.name}.weight"), self.name).relu_()


class Branching(nn.Module):
    def __init__(self, spy):
        super().__init__()
        self.spy, self.stem = spy, Spied(spy, "stem")
        self.arms = nn.ModuleList([Spied(spy, "left"), stack(deep=Spied(spy, "right"))])

    def forward(self, x):
        x = self.stem(x)
        return self.spy(self.arms[0](x) + self.arms[1](x), "glue")


def both_ways(paths):
    return {
        f"{name}{part}{prime}": f"{phase} {path}"
        for name, path in paths.items()
        for part in ("", ".weight")
        for prime, phase in (("", "forward"), ("'", "backward"))
    }


ARMS = {"stem": "stem", "left": "arms/0", "right": "arms/1/deep"}
GLUE = {"glue": "forward", "glue'": "backward"}


def test_each_op_and_its_gradient_are_charged_to_the_module_that_made_it():
    spy = Spy()
    model = spy.watch(Branching(spy))
    for _ in range(3):
        spy(model(X), "loss").sum().backward()
    assert spy.payers() == both_ways(ARMS) | GLUE | {"loss": None, "loss'": None}
    profile = layerclock.report(model)
    assert [row.path for row in profile] == ["stem", "arms", "arms/0", "arms/1", "arms/1/deep"]
    assert (profile.mode, steps(profile), profile.batch_shape) == ("train", 3, (8, 4))
    assert (profile["deep"].params, profile["deep"].output_shape, profile["deep"].calls) == (
        4,
        (8, 4),
        1,
    )


def test_the_batch_shape_is_that_of_the_first_input_that_is_not_empty():
    class Tabular(nn.Linear):
        def forward(self, categories, numbers):
            return super().forward(numbers)

    model = layerclock.instrument(Tabular(4, 1))
    model(torch.empty(8, 0), X)
    assert layerclock.report(model).batch_shape == (8, 4)


def test_a_step_has_phases_and_regions():
    spy = Spy()
    model = spy.watch(Branching(spy))

    class Loss(nn.MSELoss):
        def forward(self, output):
            return spy(output, "loss").sum()

    class Optimizer(torch.optim.Optimizer):
        def step(self):
            spy.note("update")

    optimizer = Optimizer(model.parameters(), {})
    for _ in range(2):
        with layerclock.step():
            with layerclock.region("augment"):
                x = spy(X.clone().requires_grad_(), "noise")
            for _ in range(2):
                Loss()(model(x.detach() if _ else x)).backward()
            optimizer.step()
            spy.note("logging")
    rest = {"loss": "loss", "loss'": "loss", "update": "optimizer", "logging": "other"}
    noise = {"noise": "other augment", "noise'": "backward augment"}
    assert spy.payers() == both_ways(ARMS) | GLUE | rest | noise
    profile = layerclock.report(model)
    assert (steps(profile), profile["stem"].calls) == (2, 2)
    assert sum(t.total for t in profile.phases.values() if t) == pytest.approx(profile.step.total)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_in_each_layers_backward_pass(reentrant):
    spy = Spy()

    class Saving(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = Spied(spy, "a"), Spied(spy, "b")

        def forward(self, x):
            return checkpoint(lambda x: self.b(self.a(x)), x, use_reentrant=reentrant)

    model = spy.watch(stack(stem=Spied(spy, "stem"), block=Saving()))
    train(model)
    payers = spy.payers()
    for name in "ab":
        assert payers[name] == {f"forward block/{name}", f"backward block/{name}"}
        assert payers[f"{name}'"] == f"backward block/{name}"
    assert payers["stem'"] == "backward stem"
    profile = layerclock.report(model)
    assert (steps(profile), profile["a"].calls, profile.dropped) == (3, 1, 0)


def test_a_gradient_penalty_stays_with_its_layers():
    spy = Spy()
    model = spy.watch(Branching(spy))
    x = X.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
    slope.square().sum().backward()
    assert {name: spy.payers()[f"{name}'''"] for name in ARMS} == {
        name: f"backward {path}" for name, path in ARMS.items()
    }


def test_resnet_18_has_every_module_timed_and_the_same_gradients():
    plain = pytest.importorskip("torchvision").models.resnet18(num_classes=3)
    model, x = layerclock.instrument(copy.deepcopy(plain)), torch.randn(2, 3, 32, 32)
    for each in (plain, model):
        train(each, 2, x)
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    profile = layerclock.report(model)
    names = {name.replace(".", "/") for name, _ in plain.named_modules()} - {""}
    assert {row.path for row in profile if row.forward and row.backward} == names
    assert profile["layer1/0/relu"].calls == 2


def test_frozen_unused_and_lazy_modules_say_why():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.spare = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 4)
            self.lazy, self.lstm = nn.LazyLinear(2), nn.LSTM(2, 3)

        def forward(self, x):
            return self.lstm(self.lazy(self.frozen(x)))[0]

    model = layerclock.instrument(Net())
    train(model)
    profile = layerclock.report(model)
    assert (profile["frozen"].backward, profile["frozen"].note) == (
        None,
        "no gradient is computed for it",
    )
    assert profile["spare"].forward is None
    assert profile["spare"].note
    assert (profile["lazy"].params, profile["lstm"].output_shape) == (10, ((8, 3), (1, 3), (1, 3)))


def test_inference_is_a_mode_of_its_own_and_keeps_the_fast_path():
    model = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    x = torch.randn(2, 3, 8)
    with torch.inference_mode():
        expected = model(x)
        layerclock.instrument(model)
        assert all(torch.equal(model(x), expected) for _ in range(2))
    assert layerclock.report(model).mode == "predict"


def test_copies_and_exports_hold_nothing_of_layerclock(tmp_path):
    model = layerclock.instrument(nested())
    train(model)
    assert b"layerclock" not in pickle.dumps(model)
    traced = [torch.jit.trace(model, X)] if hasattr(torch.jit, "trace") else []  # not in 2.16
    for other in (copy.deepcopy(model), *traced, torch.fx.symbolic_trace(model)):
        assert torch.equal(other(X), model(X))
    assert torch.equal(torch.export.export(model, (X,)).module()(X), model(X))
    profile = layerclock.report(model)
    for suffix in ("json", "html", "csv", "prof", "trace.json"):
        profile.save(tmp_path / f"p.{suffix}")
    assert str(layerclock.load(tmp_path / "p.json")) == str(profile)
    assert len(layerclock.compare(profile, profile).layers) == 5
    torch.save(model, io.BytesIO())


def test_reset_remove_and_dropping_the_model():
    model = layerclock.instrument(nested())
    train(model)
    layerclock.reset(model)
    train(model, 2)
    assert steps(layerclock.report(model)) == 2
    pending = model(X).sum()
    layerclock.remove(model)
    pending.backward()
    with pytest.raises(LayerclockError, match="not instrumented"):
        layerclock.report(model)
    train(layerclock.instrument(model))
    reference = weakref.ref(model)
    del model, pending
    assert (reference(), sessions) == (None, {})


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_an_exception_leaves_its_step_out(where):
    model = layerclock.instrument(nested())
    train(model)

    def fail(*_):
        raise KeyboardInterrupt

    hook = (
        model.head.register_forward_hook if where == "forward" else model.first.weight.register_hook
    )
    with hook(fail), pytest.raises(KeyboardInterrupt):
        train(model)
    train(model, 1)
    profile = layerclock.report(model)
    assert (steps(profile), profile["head"].calls) == (4, 1)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (tracker, "next_node_number"),  # as any move is recorded
        (_core, "write"),
        (backward, "native_of"),  # as a node is about to run
        (private_torch, "after_last_node"),
    ],
)
def test_a_fault_in_layerclock_does_not_end_training(monkeypatch, complaints, owner, name):
    """It is planted once the moves are cached, in each of the first few calls of a step."""
    twin, original = nested(), getattr(owner, name)
    model = copy.deepcopy(twin)
    train(twin, 1)
    for spared in range(1 if name in ("after_last_node", "native_of") else 4):
        train(layerclock.instrument(model))
        calls = itertools.count()

        def faulty(*args, calls=calls, spared=spared):
            return original(*args) if next(calls) != spared else 1 / 0

        model.zero_grad()
        with monkeypatch.context() as broken:
            broken.setattr(owner, name, faulty)
            train(model, 1)
        assert "Timing stopped" in complaints.pop()
        assert torch.equal(model.first.weight.grad, twin.first.weight.grad)


def test_the_wait_for_other_ranks_is_no_layers(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    try:
        model = layerclock.instrument(nested())
        wrapped = nn.parallel.DistributedDataParallel(model)
        for _ in range(3):
            with layerclock.step():
                train(wrapped, 1)
    finally:
        torch.distributed.destroy_process_group()
    assert layerclock.report(model).phases.reduce.count == 2


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2 = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return self.fc2(self.fc1(x))


class Compiler:
    def __init__(self):
        torch.compiler.reset()
        self.graphs = []

    def __call__(self, graph, _):
        self.graphs.append(graph)
        return graph


@pytest.mark.parametrize(
    ("version", "is_safe"), [("2.6.0", False), ("2.7.1", False), ("2.8.0", True)]
)
def test_asking_after_the_compiler_drops_no_reference(monkeypatch, version, is_safe):
    """The getter of some releases does, so they are played here, whichever is installed."""
    asked = []
    eval_frame = torch._C._dynamo.eval_frame
    monkeypatch.setattr(torch, "__version__", version)
    monkeypatch.setattr(eval_frame, "get_eval_frame_callback", lambda: asked.append(1), False)
    assert not runpy.run_path(private_torch.__file__)["compiler_is_watching"]()
    assert bool(asked) is is_safe


def test_with_another_backend_the_model_is_timed_as_a_whole():
    """And so it is with a PyTorch that is too old for markers."""
    compiler = Compiler()
    compiled = layerclock.instrument(torch.compile(Pair(), backend=compiler, fullgraph=True))
    train(compiled)
    profile = layerclock.report(compiled)
    assert (profile.model, profile.execution, profile.fused) == ("Pair", "inductor", False)
    assert profile.phases["forward"].count == profile.phases["backward"].count == 2
    assert any("timed as a whole" in note for note in profile.notes)
    assert len(compiler.graphs) == 1
    if not hasattr(torch.compiler, "set_stance"):  # an older PyTorch
        return
    layerclock.reset(compiled)
    with torch.compiler.set_stance("force_eager"):
        train(compiled)
    profile = layerclock.report(compiled)
    assert (profile.execution, profile["fc1"].calls, profile["fc1"].note) == ("eager", 1, None)


@pytest.mark.parametrize("in_place", [False, True])
def test_with_another_backend_a_part_is_timed_as_a_whole(in_place):
    compiler, model = Compiler(), nested()
    model.block = Pair()
    if in_place:
        model.block.compile(backend=compiler)
    else:
        model.block = torch.compile(model.block, backend=compiler)
    train(layerclock.instrument(model))
    profile = layerclock.report(model)
    assert [row.path for row in profile] == ["first", "block", "block/fc1", "block/fc2", "head"]
    assert (profile["block"].backward.count, profile["block"].calls) == (2, 1)
    assert any("timed as a whole" in note for note in profile.notes)
    assert len(compiler.graphs) == 1


def test_a_model_that_an_old_pytorch_hides_in_a_function_gives_no_empty_table(monkeypatch):
    monkeypatch.setattr(private_dynamo, "FIRST_RELEASE", (99,))
    compiler, model = Compiler(), layerclock.instrument(nested())

    @torch.compile(backend=compiler, fullgraph=True)
    def loss():
        return model(X).sum()

    for _ in range(2):
        with layerclock.step():
            loss().backward()
    assert len(compiler.graphs) == 1
    with pytest.raises(LayerclockError, match=r"No step.*torch\.compile"):
        layerclock.report(model)


def test_no_tensorflow_is_loaded():
    code = (
        "import sys, torch, layerclock\n"
        "with layerclock.profiling(model := torch.nn.Sequential(torch.nn.ReLU())):\n"
        "    model(torch.ones(1))\n"
        "assert not {'tensorflow', 'keras', 'fastai'} & set(sys.modules)"
    )
    assert b"ReLU" in subprocess.check_output([sys.executable, "-c", code])


def test_mark_hands_a_tensor_back_and_points_to_region(complaints):
    class Marked(nn.Linear):
        def forward(self, x):
            assert layerclock.mark(x, "product") is x
            return super().forward(x)

    layerclock.instrument(Marked(2, 2))(torch.ones(1, 2))
    assert "with layerclock.region('product')" in complaints.pop()


def test_modules_that_are_renumbered_take_over_the_rows_of_their_new_paths():
    model = layerclock.instrument(nn.Sequential(*(nn.Linear(4, 4) for _ in range(3))))
    train(model)
    del model[0]
    train(model, 2)
    assert [(row.path, row.backward.count) for row in layerclock.report(model)] == [
        ("0", 4),
        ("1", 4),
        ("2", 2),
    ]


def test_a_wrapper_of_an_optimizer_that_skips_its_constructor():
    spy = Spy()
    model = spy.watch(nested())

    class Lookahead(torch.optim.Optimizer):
        def __init__(self, inner):
            self.inner = inner

        def step(self):
            self.inner.step()
            spy.note(number)

    optimizer, step = Lookahead(torch.optim.SGD(model.parameters(), 0.1)), Lookahead.step
    for number in range(3):  # noqa: B007
        with layerclock.step():
            train(model, 1)
            optimizer.step()
    assert [spy.payers()[number] for number in (1, 2)] == ["optimizer"] * 2  # after the warm-up
    layerclock.remove(model)
    assert Lookahead.step is step


def test_a_loss_that_the_model_works_out_itself_is_the_loss_phase():
    spy = Spy()

    class Loss(nn.MSELoss):
        def forward(self, output):
            return spy(output, "loss").sum()

    class Net(Pair):
        def forward(self, x):
            return Loss()(super().forward(x))

    train(spy.watch(Net()))
    assert spy.payers() == {"loss": "loss", "loss'": "loss"}


def test_a_gradient_that_a_module_takes_in_its_call_is_its_forward_pass():
    spy = Spy()

    class Force(nn.Module):
        def __init__(self):
            super().__init__()
            self.energy = Spied(spy, "energy")

        def forward(self, x):
            return torch.autograd.grad(self.energy(x).sum(), x)[0]

    spy.watch(stack(force=Force()))(X.clone().requires_grad_())
    assert spy.payers()["energy'"] == "forward force"


def test_a_backward_pass_beyond_what_is_remembered_says_so(monkeypatch, complaints):
    monkeypatch.setattr(tracker, "_MANY_MOVES", 4)
    monkeypatch.setattr(tracker, "_MOST_MOVES", 8)
    train(layerclock.instrument(nn.Sequential(*(nn.Linear(4, 4) for _ in range(20)))), 1)
    assert "counted outside layers" in complaints.pop()


def test_a_hook_that_another_library_has_taken_out_is_named():
    call = nn.Module.__call__
    model = layerclock.instrument(nested())
    nn.Module.__call__ = call
    train(model)
    with pytest.raises(LayerclockError, match="Another library has replaced"):
        layerclock.report(model)
