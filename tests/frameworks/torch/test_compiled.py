"""`torch.compile` with Inductor: who pays for each kernel, and that nothing else changes.

Compiling a C++ kernel takes seconds, so all models but one have only products and an opaque op.
"""

import copy
import gc
import re
import weakref
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import layerclock
from layerclock import _core
from layerclock._frameworks.torch.compiled import (
    installing,
    kernel_ops,
    op_table,
    private_dynamo,
    programs,
)
from layerclock._frameworks.torch.compiled.private_inductor import Wrapper
from layerclock._frameworks.torch.session import sessions
from layerclock._frameworks.versions import release

if release(torch.__version__) < private_dynamo.FIRST_RELEASE:
    pytest.skip("this PyTorch gets no markers", allow_module_level=True)

from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.select_algorithm import extern_kernels

X = torch.randn(8, 4)
PATHS = ["first", "blocks/0/a", "blocks/0/b", "blocks/1/a", "blocks/1/b", "head"]
STEP = [f"forward {path}" for path in PATHS] + [f"backward {path}" for path in PATHS[::-1]]
charged = []  # whom the latest record charged, each time that `spy` ran


@torch.library.custom_op("layerclock_tests::spy", mutates_args=())
def spy(x: torch.Tensor) -> torch.Tensor:
    for session in list(sessions.values())[:1]:
        records = _core.read(max(_core.position() - 64, 0))[0]
        codes = records["code"][records["channel"] == session.journal.channel]
        if len(codes) and codes[-1] >= 0:
            payer, paths = session.journal.payers[codes[-1]], session.tree.timed_paths()
            charged.append(" ".join([payer.phase, *(paths[each] for each in payer.layers[-1:])]))
    return x.clone()


spy.register_fake(torch.empty_like)
spy.register_autograd(lambda _, gradient: spy(gradient))


class Spied(nn.Linear):
    def __init__(self):
        super().__init__(4, 4, bias=False)

    def forward(self, x):
        return spy(super().forward(x))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.between = Spied(), Spied(), lambda: None

    def forward(self, x):
        x = self.a(x)
        self.between()
        return self.b(x)


class Net(nn.Module):
    def __init__(self, call=lambda block, x: block(x)):
        super().__init__()
        self.first, self.blocks, self.head = Spied(), nn.ModuleList([Block(), Block()]), Spied()
        self.call = call

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.call(block, x)
        return self.head(x)


@pytest.fixture(scope="module", autouse=True)
def quick_compiler(tmp_path_factory):
    """With empty caches, and without the trial builds that find the processor's vector unit."""
    settings = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
    with pytest.MonkeyPatch.context() as patch, config.patch(settings | {"compile_threads": 1}):
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("inductor")))
        yield


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()
    counters.clear()


def train(function, steps=3, x=X):
    """Return who was charged in the last step."""
    for _ in range(steps):
        charged.clear()
        function(x).sum().backward()
    return list(charged)


def graphs():
    return counters["stats"]["unique_graphs"]


def calls(profile):
    return {row.path: row.calls for row in profile if row.forward and row.backward}


def own_code_seen_by_dynamo():
    codes = filter(None, (each() for each in torch._dynamo.convert_frame.input_codes.seen))
    return [each for each in codes if re.search("/layerclock/_[a-z]", each.co_filename)]


def whole(model):
    return torch.compile(model, fullgraph=True)


def in_place(model):
    model.compile(fullgraph=True)
    return model


def in_a_function(model):
    return torch.compile(lambda x: model(x), fullgraph=True)


def block_by_block(model):
    model.blocks[0] = torch.compile(model.blocks[0], fullgraph=True)
    model.blocks[1].compile(fullgraph=True)
    return model


@pytest.mark.parametrize("instruments_first", [False, True])
@pytest.mark.parametrize("compile_it", [whole, in_place, in_a_function, block_by_block])
def test_each_kernel_is_charged_to_its_layer(compile_it, instruments_first):
    model = Net()
    if instruments_first:
        layerclock.instrument(model)
    function = compile_it(model)
    if not instruments_first:
        layerclock.instrument(function if isinstance(function, nn.Module) else model)
    assert train(function) == STEP
    assert graphs() == 1  # which the blocks share

    profile = layerclock.report(model)
    assert calls(profile) == dict.fromkeys([*PATHS, "blocks/0", "blocks/1"], 1) | {"blocks": 0}
    assert (profile.model, profile.execution, profile.fused) == ("Net", "inductor", True)
    assert (profile.step.count, profile.warmup, profile.batch_shape) == (2, 1, (8, 4))
    assert profile["blocks/1/a"].output_shape == (8, 4)
    assert not any("compile" in note for note in profile.notes)


def test_a_container_that_is_compiled_as_a_part_is_called_once():
    block = nn.Sequential(OrderedDict(a=Spied(), again=(shared := Spied()), more=shared))
    model = layerclock.instrument(nn.Sequential(OrderedDict(block=whole(block))))
    assert train(model)[:3] == ["forward block/a", "forward block/again", "forward block/again"]
    assert calls(layerclock.report(model)) == {"block": 1, "block/a": 1, "block/again": 2}


def test_graph_breaks_are_followed_and_none_is_added():
    model = Net()
    for block in model.blocks:
        block.between = torch._dynamo.graph_break
    train(compiled := torch.compile(model), 1)
    untouched = graphs(), counters["graph_break"].total()
    counters.clear()

    layerclock.instrument(model)
    assert train(compiled) == STEP
    assert (graphs(), counters["graph_break"].total()) == untouched
    assert not own_code_seen_by_dynamo()
    assert set(calls(layerclock.report(model)).values()) == {0, 1}


def test_a_recompilation_is_warm_up_and_dynamic_shapes_stay_dynamic():
    compiled = layerclock.instrument(whole(Net()))
    for size in (8, 8, 9, 10, 11):
        assert train(compiled, 1, torch.ones(size, 4)) == STEP
    profile = layerclock.report(compiled)
    assert (graphs(), profile.warmup, profile.step.count) == (2, 2, 3)
    assert profile._run.compilations == 2
    assert profile["head"].output_shape == (None, 4)


@pytest.mark.parametrize("compile_it", [whole, block_by_block])
def test_what_a_checkpoint_recomputes_is_in_the_backward_pass(compile_it):
    model = Net(lambda block, x: checkpoint(block, x, use_reentrant=False))
    found = train(layerclock.instrument(compile_it(model)))
    assert found[:6] == STEP[:6]
    assert set(found[6:]) == set(STEP[6:])
    assert found.count("backward blocks/0/a") == found.count("backward blocks/1/a") == 2
    assert layerclock.report(model)["blocks/0/a"].calls == 1


def test_other_settings_need_no_compiling():
    compiled = layerclock.instrument(whole(Net()), depth=1)
    assert train(compiled) == [each.partition("/")[0] for each in STEP]
    layerclock.instrument(compiled, only="head")
    assert [each for each in train(compiled) if " " in each] == ["forward head", "backward head"]
    layerclock.instrument(compiled, every=4)
    steps = [train(compiled, 1) for _ in range(16)]
    assert steps.count(STEP) == layerclock.report(compiled)["head"].backward.count < 8
    assert steps.count(STEP) + steps.count([]) == 16
    assert graphs() == 1


def test_a_model_that_shares_the_code_is_not_charged():
    timed, other = layerclock.instrument(whole(Net())), whole(Net())
    assert train(timed) == STEP
    assert train(other) == []
    assert (graphs(), layerclock.report(timed).step.count) == (1, 2)


def test_no_cache_mixes_marked_and_untouched_programs(monkeypatch):
    started, start = [], programs.Program.start
    monkeypatch.setattr(programs.Program, "start", lambda self: started.append(1) or start(self))
    compiled = whole(Net())

    def marked_programs():
        started.clear()
        counters.clear()
        train(compiled, 1, torch.ones(3, 4))  # no other test has this shape
        return len(started), counters["aot_autograd"]["autograd_cache_hit"]

    for from_cache in (0, 1):
        assert marked_programs() == (0, from_cache)
        layerclock.instrument(compiled)
        assert marked_programs() == (2, from_cache)
        assert charged == STEP
        layerclock.remove(compiled)


def test_the_same_ops_in_other_modules_are_another_program():
    flat = nn.Sequential(Spied(), Spied())
    nested = nn.Sequential(nn.Sequential(Spied()), Spied())
    for model, first in ((flat, "forward 0"), (nested, "forward 0/0")):
        assert train(whole(layerclock.instrument(model)))[:2] == [first, "forward 1"]
        layerclock.remove(model)


def test_a_backward_pass_that_is_compiled_after_remove_is_cached_with_its_markers():
    compiled, x = layerclock.instrument(whole(Net())), torch.ones(5, 4)
    loss = compiled(x).sum()
    layerclock.remove(compiled)
    loss.backward()
    assert train(layerclock.instrument(compiled), x=x) == STEP


def test_a_compiled_step_keeps_its_phases():
    class Spying(torch.optim.Optimizer):
        def step(self):
            torch._dynamo.graph_break()  # as PyTorch's own optimizers do
            return spy(self.param_groups[0]["params"][0].grad)

    model = layerclock.instrument(Net())
    optimizer = Spying(model.parameters(), {})

    @torch.compile
    def step(x):
        spy(model(x)).backward(x)
        return optimizer.step()

    for _ in range(3):
        charged.clear()
        step(X)
    assert charged == [*STEP[:6], "loss", "loss", *STEP[6:], "optimizer"]
    assert layerclock.report(model).step_kind == "loop"
    assert not own_code_seen_by_dynamo()


def test_a_product_that_takes_in_its_callers_sum_keeps_its_layer(monkeypatch):
    class Residual(Block):
        def forward(self, x):
            return self.a(x) + x

    model, multiply = Residual(), torch.addmm
    model.a = nn.Linear(4, 4, bias=False)
    monkeypatch.setattr(extern_kernels, "addmm", lambda *a, **k: spy(multiply(*a, **k)))
    assert train(layerclock.instrument(whole(model))) == ["forward a"]


def test_fused_layers_share_a_kernel_and_give_the_same_bits():
    layers = OrderedDict(linear=nn.Linear(4, 4, bias=False), tanh=nn.Tanh(), drop=nn.Dropout())
    model, results = nn.Sequential(layers), []
    for each in (copy.deepcopy(model), layerclock.instrument(model, fused=False)):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append([whole(each)(X) for _ in range(3)])
        if each is not model:
            assert not torch.equal(*results[0][:2])
    assert all(map(torch.equal, *results))
    profile = layerclock.report(model)
    assert [row.fused_with for row in profile] == [(), ("drop",), ("tanh",)]
    assert any("fused=False changes nothing" in note for note in profile.notes)


def test_a_program_that_can_hold_no_markers_is_timed_as_a_whole(monkeypatch):
    monkeypatch.setattr(Wrapper, "can_hold_markers", False)
    model = layerclock.instrument(block_by_block(Net()))
    with config.patch(force_disable_caches=True):
        assert train(model) == [each.removesuffix("/a").removesuffix("/b") for each in STEP]
    profile = layerclock.report(model)
    assert profile["blocks/0/a"].forward is None
    assert "timed as a whole" in profile["blocks/0/a"].note
    assert any("CUDA graphs" in note for note in profile.notes)


@pytest.mark.parametrize(("owner", "name"), [(installing, "Outline"), (kernel_ops, "ops_of")])
def test_a_fault_while_compiling_does_not_end_training(monkeypatch, complaints, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    model = layerclock.instrument(Net())
    with config.patch(force_disable_caches=True):
        train(whole(model))
    assert all(weight.grad is not None for weight in model.parameters())
    assert "division by zero" in complaints.pop()


def test_compiled_code_keeps_no_model_alive():
    compiled = layerclock.instrument(whole(model := Net()))
    train(compiled, 1)
    reference = weakref.ref(model)
    del model, compiled
    gc.collect()
    assert reference() is None


class Products(nn.Module):
    """Each product has a size of its own. One is in no module, and so in a graph without any."""

    def __init__(self, between=lambda: None):
        super().__init__()
        self.a, self.b, self.between = nn.Linear(4, 6, False), nn.Linear(6, 4, False), between
        self.mix = nn.Parameter(torch.eye(4))

    def forward(self, x):
        x = self.b(self.a(x))
        self.between()
        return x @ self.mix


def products(**options):
    blocks = nn.Sequential(Products(**options), Products(**options))
    return nn.Sequential(OrderedDict(first=nn.Linear(4, 4, False), blocks=blocks))


def costs_of(model, function, x=X, has_gradients=True):
    layerclock.instrument(model, costs=True)
    with torch.set_grad_enabled(has_gradients):
        for _ in range(4):
            if (output := function(x)).requires_grad:
                output.backward(x)
    return layerclock.report(model)


def figures(profile):
    return {
        row.path: (
            row.forward_flops,
            row.backward_flops,
            row.saved_bytes,
            row._forward_work and row._forward_work.bytes,
        )
        for row in profile
    }


def eager_figures(**options):
    found = figures(costs_of(model := products(), model, **options))
    layerclock.remove(model)
    return found


@pytest.mark.parametrize(
    ("compile_it", "options"),
    [
        (whole, {}),
        (in_place, {}),
        (in_a_function, {}),
        (block_by_block, {}),
        (torch.compile, {"between": torch._dynamo.graph_break}),
    ],
)
def test_compiled_steps_are_counted_as_eager_ones_are(compile_it, options):
    expected, model = eager_figures(), products(**options)
    profile = costs_of(model, compile_it(model))
    assert figures(profile) == expected
    assert expected["blocks/1/a"][:3] == (2 * 8 * 4 * 6, 4 * 8 * 4 * 6, 8 * 4 * 4)
    assert [x.execution for x in sessions[id(model)].counts.all()] == ["inductor"]
    assert (profile.execution, profile.step.count) == ("inductor", 2)
    assert profile["blocks/1/a"].efficiency > 0
    assert not any("compile" in note for note in profile.notes)


def test_a_program_from_the_cache_is_counted():
    expected, x = eager_figures(x=torch.ones(7, 4)), torch.ones(7, 4)
    for from_cache in (0, 1):
        model = products()
        assert figures(costs_of(model, whole(model), x)) == expected
        assert counters["aot_autograd"]["autograd_cache_hit"] == from_cache
        layerclock.remove(model)


def test_dynamic_sizes_are_those_of_the_counted_step():
    compiled = torch.compile(model := products(), dynamic=True)
    for x in (torch.ones(5, 4), torch.ones(11, 4)):
        layerclock.instrument(model, costs=True)
        layerclock.reset(model)
        assert figures(costs_of(model, compiled, x)) == eager_figures(x=x)
    assert graphs() == 1


def test_compiled_inference_is_counted():
    expected, model = eager_figures(has_gradients=False), products()
    assert figures(costs_of(model, whole(model), has_gradients=False)) == expected


def test_counting_changes_no_gradient_and_keeps_no_tensor():
    model, gradients = layerclock.instrument(products(), costs=True), []
    compiled = whole(model)
    for _ in range(3):  # it is compiled, counted and timed
        model.zero_grad()
        output = compiled(X)
        storage = StorageWeakRef(output.untyped_storage())
        loss = output.sum()
        del output
        assert storage.expired()
        loss.backward()
        gradients.append(torch.cat([each.grad.flatten() for each in model.parameters()]))
    assert layerclock.report(model)["first"].forward_flops
    assert all(torch.equal(gradients[0], each) for each in gradients)


def test_a_compiled_custom_op_is_not_taken_for_no_work():
    profile = costs_of(model := Net(), whole(model))
    assert (profile["head"].forward_flops, profile["head"].backward_flops) == (None, None)
    assert "layerclock_tests::spy cannot be counted" in profile["head"].note


def test_a_product_that_became_a_multiplication_is_counted():
    model = nn.Sequential(nn.Linear(4, 1, False))
    profile = costs_of(model, whole(model), torch.ones(1, 4), has_gradients=False)
    assert (counters["inductor"]["decompose_mm"] > 0, profile["0"].forward_flops) == (True, 8)


def test_a_fault_in_listing_ops_costs_only_the_count(monkeypatch):
    monkeypatch.setattr(op_table, "table_of", lambda _: 1 / 0)
    with config.patch(force_disable_caches=True):
        profile = costs_of(model := products(), whole(model))
    assert (profile["first"].forward.count > 0, profile["first"].forward_flops) == (True, None)
    assert "not counted in compiled code" in profile.notes[-1]


def test_code_without_markers_is_not_counted_and_a_note_says_what_is():
    model = products()
    model.blocks[1].compile(backend="aot_eager")
    profile = costs_of(model, model)
    assert (profile["first"].forward_flops, profile["first"].saved_bytes) == (None, None)
    assert "not counted in compiled code" in profile.notes[-1]

    layerclock.reset(model)
    with torch.compiler.set_stance("force_eager"):
        train(model, steps=1)
    train(model)
    profile = layerclock.report(model)
    assert (profile.execution, profile["first"].forward_flops) == ("inductor", 2 * 8 * 4 * 4)
    assert "counted in an uncompiled step" in profile.notes[-1]
