"""What `costs=True` counts in PyTorch, against the textbook and against autograd's own view."""

import copy
import threading
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch_loops import net

import layerclock
from layerclock._frameworks.torch import node_observer
from layerclock._frameworks.torch.costs import flops, kernels, program_ops, recording
from layerclock._frameworks.torch.costs.op_log import Op, Operand, op_log
from layerclock._frameworks.torch.costs.probe import TorchProbe
from layerclock._model.records import Payer

X = torch.ones(8, 4)
PRODUCT, BATCH = 2 * 8 * 4 * 4, 8 * 4 * 4


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def stack(**parts):
    return nn.Sequential(OrderedDict(parts))


def first_of(outputs):
    return outputs[0] if isinstance(outputs, tuple) else outputs


def counted(model, x=X, steps=2, **options):
    layerclock.instrument(model, costs=True, **options)
    for _ in range(steps):
        if (output := first_of(model(x))).requires_grad:
            output.sum().backward()
    assert not op_log.is_watching
    return layerclock.report(model)


def flops_of(row):
    return row.forward_flops, row.backward_flops


def attending(**options):
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    return Calling(lambda self, x: self.inner(x, x, x, **options)[0], inner=attention)


ATTENTION = 2 * 15 * 4 * 8 * 8 + 4 * 3 * 5 * 5 * 8
LAYERS = {
    "linear": (lambda: nn.Linear(8, 6), (3, 5, 8), 2 * 15 * 8 * 6),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3), (2, 4, 9), 2 * 2 * 7 * 6 * 4 * 3),
    "strided": (lambda: nn.Conv2d(4, 6, 3, 2, 1), (2, 4, 8, 8), 2 * 2 * 16 * 6 * 4 * 9),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 8, 8), 2 * 2 * 36 * 6 * 2 * 9),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), (2, 4, 8, 8), 2 * 2 * 36 * 4 * 9),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2), (2, 4, 5, 5), 2 * 2 * 25 * 4 * 6 * 9),
    "attention": (lambda: attending(need_weights=False), (3, 5, 8), ATTENTION),
    "attention by products": (attending, (3, 5, 8), ATTENTION),
    "pooling": (lambda: nn.AvgPool2d(2), (2, 4, 8, 8), 0),
    "norm": (lambda: nn.BatchNorm2d(4), (2, 4, 8, 8), 0),
}


@pytest.mark.parametrize("name", LAYERS)
def test_flops_are_the_textbooks(name):
    make, shape, expected = LAYERS[name]
    profile = counted(stack(layer=make()), torch.randn(shape, requires_grad=True))
    assert flops_of(profile["layer"]) == (expected, 2 * expected)


@pytest.mark.parametrize(("kind", "gates"), [(nn.RNN, 1), (nn.GRU, 3), (nn.LSTM, 4)])
def test_flops_of_recurrent_layers(kind, gates):
    model = stack(layer=kind(4, 6, num_layers=2, bidirectional=True))
    row = counted(model, torch.randn(30, 2, 4, requires_grad=True))["layer"]
    expected = 2 * 60 * 2 * gates * 6 * (4 + 6 + 12 + 6)
    assert row.forward_flops == expected
    # The first state needs no gradient, unless one kernel does all time steps.
    assert row.backward_flops == pytest.approx(2 * expected, rel=0.01)


def test_the_fast_paths_of_inference_are_taken_and_counted(monkeypatch):
    encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model, x = stack(attention=attending(), encoder=encoder).eval(), torch.randn(3, 5, 8)
    monkeypatch.delattr(functional, "multi_head_attention_forward")  # the slow path
    with torch.no_grad():
        profile = counted(model, x)
    assert profile["attention"].forward_flops == ATTENTION
    assert profile["encoder"].forward_flops == ATTENTION + 2 * 2 * 15 * 8 * 16


@pytest.mark.parametrize("name", ["flash", "efficient", "cudnn"])
def test_a_gpus_attention_has_its_arguments_where_the_formula_looks(name):
    shapes = {"query": [2, 4, 5, 8], "key": [2, 2, 7, 8], "value": [2, 2, 7, 16]}
    forward = 2 * 2 * 4 * 5 * 7 * (8 + 16)
    for suffix, expected in [("", forward), ("_backward", 2 * forward)]:
        if hasattr(torch.ops.aten, full := f"_scaled_dot_product_{name}_attention{suffix}"):
            assert flops.of(made_up_op(full, shapes)) == (expected, "float16")


def test_cudnns_recurrent_kernels_have_theirs_too():
    weights = [Operand(shape=each) for each in ([24, 4], [24, 6], [24], [24])]
    shapes, forward = {"input": [30, 2, 4]}, 2 * 60 * 24 * 10
    assert flops.of(made_up_op("_cudnn_rnn", shapes, weight=weights))[0] == forward
    for trains in (False, True):
        mask = [True, False, False, trains]
        op = made_up_op("_cudnn_rnn_backward", shapes, weight=weights, output_mask=mask)
        assert flops.of(op)[0] == forward * (1 + trains)


def made_up_op(name, shapes, **others):
    given = {key: Operand(shape=shape, dtype="Half") for key, shape in shapes.items()} | others
    op = Op(0, f"aten::{name}", "", "", "[]")
    schema = getattr(torch.ops.aten, name).default._schema
    op.arguments = [given.get(each.name) for each in schema.arguments]
    return op


def test_autocast_and_vmap_show_the_product_that_runs():
    mapped = Calling(lambda self, x: torch.vmap(lambda row: row @ self.w)(x))
    mapped.w = nn.Parameter(torch.ones(4, 4))
    model = stack(mapped=mapped, plain=Calling(lambda _, x: torch.mm(x.float(), X[:4])))
    with torch.autocast("cpu", torch.bfloat16):
        profile = counted(model)
    assert [row.forward_flops for row in profile] == [PRODUCT, PRODUCT]
    (count,) = layerclock._frameworks.torch.session.sessions[id(model)].counts.all()
    assert count.tallies[2, False].flops == {"bfloat16": PRODUCT}


class Foreign(torch.autograd.Function):
    """It fills its result behind PyTorch's back, as a Triton kernel does."""

    @staticmethod
    def forward(_, x):
        result = torch.empty_like(x)
        result.numpy()[:] = 1
        return result

    @staticmethod
    def backward(_, gradient):
        return gradient


def in_a_thread(self, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(self.inner, x).result()


@pytest.mark.parametrize(
    ("function", "named"),
    [
        (lambda _, x: torch.fft.fft(x).real, "_fft_r2c"),
        (lambda _, x: torch.linalg.solve(torch.eye(8), x), "solve"),
        (lambda _, x: torch.sparse.mm(torch.eye(8).to_sparse(), x), "mm"),
        (lambda _, x: Foreign.apply(x), "a kernel from outside PyTorch"),
        (lambda _, x: x + torch.from_numpy(x.detach().numpy() @ X[:4].numpy()), "NumPy code"),
        (in_a_thread, "a worker thread"),
    ],
)
def test_what_cannot_be_counted_gives_no_figure(function, named):
    odd = Calling(function, inner=nn.Linear(4, 4))
    profile = counted(stack(block=stack(first=nn.Linear(4, 4), odd=odd), last=nn.Linear(4, 4)))
    assert flops_of(profile["odd"]) == flops_of(profile["block"]) == (None, None)
    assert named in profile["odd"].note
    assert profile["odd"].efficiency is None
    assert flops_of(profile["last"]) == (PRODUCT, 2 * PRODUCT)


def test_a_lookup_moves_only_its_rows_and_a_view_nothing():
    model = stack(table=nn.Embedding(1000, 4, sparse=True), flat=nn.Flatten(0), act=nn.Tanh())
    profile = counted(model, torch.arange(8))
    assert profile["table"]._forward_work.bytes == 8 * 8 + 2 * BATCH
    assert profile["table"]._memory.gradients == 8 * 8 + BATCH
    assert profile["flat"]._forward_work.ops == 0


def test_counting_changes_no_bit_even_where_a_dispatch_mode_would():
    def forward(self, x):
        y = functional.dropout(self.inner(x), 0.1)
        return y.prod(-1).sum() + (y + 2).cumprod(-1).sum() + torch.linalg.svdvals(x).sum()

    def run(model):
        torch.manual_seed(1)
        (output := model(torch.randn(16, 16))).backward()
        return output, model.inner.weight.grad, torch.get_rng_state()

    model = Calling(forward, inner=nn.Linear(16, 16))
    expected = run(copy.deepcopy(model))
    assert all(map(torch.equal, run(layerclock.instrument(model, costs=True)), expected))
    assert layerclock.report(model)["inner"].backward_flops == 2 * 16**3


def test_autograd_still_refuses_a_saved_tensor_that_was_changed():
    model = layerclock.instrument(stack(a=nn.Linear(4, 4), b=nn.Tanh()), costs=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(X).mul_(2).sum().backward()
    assert not op_log.is_watching


def test_saved_tensors_are_those_that_autograd_packs():
    encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    model = stack(conv=nn.Conv1d(6, 6, 1), act=nn.ReLU(inplace=True), encoder=encoder)
    x, packed = torch.randn(4, 6, 16), {}

    def pack(tensor):
        packed[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        held = model(x)
    weights = {each.data_ptr() for each in model.parameters()}
    profile = counted(model, x)
    assert sum(profile[name].saved_bytes for name in ("conv", "act", "encoder")) == sum(
        size for address, size in packed.items() if address not in weights
    )
    assert profile["conv"].saved_bytes == profile["act"].saved_bytes == held.nbytes


def test_a_batch_that_is_a_slice_does_not_hold_the_data_set():
    assert counted(net(), torch.ones(800, 4)[:8])["0"].saved_bytes == BATCH


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_checkpoint_saves_memory_and_adds_work(use_reentrant):
    def around(function):
        block = stack(a=nn.Linear(4, 4), b=nn.Tanh(), c=nn.Linear(4, 4), d=nn.Tanh())
        return counted(stack(first=nn.Linear(4, 4), outer=Calling(function, block=block)))["outer"]

    plain = around(lambda self, x: self.block(x))
    saving = around(lambda self, x: checkpoint(self.block, x, use_reentrant=use_reentrant))
    assert (plain.saved_bytes, saving.saved_bytes) == (3 * BATCH, BATCH)
    assert flops_of(plain) == (2 * PRODUCT, 4 * PRODUCT)
    assert flops_of(saving) == (2 * PRODUCT, 6 * PRODUCT)


def test_optimizer_state_is_by_layer_and_outlasts_the_optimizer():
    model = layerclock.instrument(net(), costs=True)
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    model(X).sum().backward()
    optimizer.step()
    del optimizer
    frozen, _, trained = (row._memory for row in layerclock.report(model))
    assert (frozen.weights, frozen.gradients, frozen.optimizer) == (80, 0, 0)
    assert (trained.weights, trained.gradients, trained.optimizer) == (80, 80, 2 * (80 + 4))


def test_only_the_first_step_is_counted_and_it_is_not_timed():
    watched = []
    model = stack(
        a=nn.Linear(4, 4), b=Calling(lambda _, x: (watched.append(op_log.is_watching), x)[1])
    )
    profile = counted(model, steps=4)
    assert watched == [True, False, False, False]
    assert (profile.warmup, profile.step.count) == (1, 3)
    layerclock.reset(model)
    model.a.weight.requires_grad_(False)
    for _ in range(3):
        model(X).sum().backward()
    profile = layerclock.report(model)
    assert (profile.warmup, profile.step.count, profile["a"].backward_flops) == (1, 2, 0)


def siamese(model, x):
    (model(x) * model(x)).sum().backward()


def with_targets(model, x):
    with torch.no_grad():
        targets = model(x)
    (model(x) - targets).sum().backward()


def accumulating(model, x):
    for _ in range(3):
        model(x).sum().backward()


def by_parts(model, x):
    model[2](model[1](model[0](x))).sum().backward()


def two_losses(model, x):
    (output := model(x)).sum().backward(retain_graph=True)
    output.mean().backward()


@pytest.mark.parametrize("in_block", [False, True])
@pytest.mark.parametrize(
    ("step", "forward", "backward"),
    [
        (siamese, 2, 2),
        (with_targets, 2, 1),
        (accumulating, 3, 3),
        (by_parts, 1, 1),
        (two_losses, 1, 2),
    ],
)
def test_a_step_has_the_work_of_all_its_passes(step, forward, backward, in_block):
    model = layerclock.instrument(net(), costs=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
    for x in DataLoader(torch.ones(24, 4), 8):
        with layerclock.step() if in_block else torch.enable_grad():
            step(model, x)
            optimizer.step()
    profile = layerclock.report(model)
    assert flops_of(profile["2"]) == (forward * PRODUCT, backward * 2 * PRODUCT)
    assert profile.step.count == 2


@pytest.mark.parametrize("calls", [1, 6])
def test_calls_without_a_backward_pass_do_not_spoil_the_count_of_training(calls):
    model = layerclock.instrument(net(), costs=True)
    for _ in range(calls):
        model(X)
    with torch.no_grad():
        model(X[:2])
    for _ in range(3):
        model(X).sum().backward()
    assert flops_of(layerclock.report(model, "train")["2"]) == (PRODUCT, 2 * PRODUCT)


def test_two_models_that_train_each_other_are_both_counted():
    maker, judge = (layerclock.instrument(net(), costs=True) for _ in range(2))
    for _ in range(3):
        judge((made := maker(X)).detach()).sum().backward()
        judge(made).sum().backward()
    assert not op_log.is_watching
    for model in (maker, judge):
        assert flops_of(layerclock.report(model, "train")["2"]) == (PRODUCT, 2 * PRODUCT)


def test_a_thread_that_ends_within_a_count_does_not_block_the_next():
    model = layerclock.instrument(net(), costs=True)
    (worker := threading.Thread(target=model, args=[X])).start()
    worker.join()
    assert flops_of(counted(net())["2"]) == (PRODUCT, 2 * PRODUCT)


def test_a_fault_costs_only_the_count(monkeypatch, complaints):
    monkeypatch.setattr(recording.Recording, "close", lambda *_: 1 / 0)
    profile = counted(net(), steps=3)
    assert (profile.step.count, profile["2"].forward_flops) == (2, None)
    assert "was not counted" in complaints.pop()


def test_without_the_observer_a_note_says_what_is_missing(monkeypatch):
    monkeypatch.setattr(node_observer, "is_available", lambda: False)
    profile = counted(net())
    assert (profile["2"].forward_flops, profile["2"].param_bytes) == (None, 80)
    assert "needs the node observer" in profile.notes[-1]


def allocate_too_much(*_, **__):
    return torch.empty(2**60, dtype=torch.uint8)


@pytest.mark.parametrize(("earlier_steps", "every"), [(0, 1), (2, 1), (2, 100)])
def test_running_out_of_memory_names_the_layer_and_the_holders(earlier_steps, every):
    greedy = Calling(lambda _, x: x + 1)
    model = stack(wide=nn.Linear(4, 64), act=nn.Tanh(), block=stack(greedy=greedy))
    layerclock.instrument(model, costs=True, every=every)
    for _ in range(earlier_steps):
        model(X).sum().backward()
    greedy.function = allocate_too_much
    with pytest.raises(RuntimeError) as plain:
        allocate_too_much()
    with pytest.raises(RuntimeError) as caught:
        model(torch.ones(800, 4))
    assert (type(caught.value), caught.value.args) == (type(plain.value), plain.value.args)
    (note,) = caught.value.__notes__
    lines = note.splitlines()
    assert lines[0].endswith("in the forward pass of block/greedy.")
    assert lines[2].startswith("  act: 205 kB saved") and lines[3].startswith("  wide: ")
    assert not op_log.is_watching


def test_running_out_of_memory_in_the_backward_pass_or_the_optimizer(monkeypatch):
    model = layerclock.instrument(net(), costs=True)
    with model[2].weight.register_hook(allocate_too_much), pytest.raises(RuntimeError) as caught:
        model(X).sum().backward()
    assert "in the backward pass of 2." in caught.value.__notes__[0]
    model(X).sum().backward()
    monkeypatch.setattr(torch, "zeros_like", allocate_too_much)
    with pytest.raises(RuntimeError) as caught:
        torch.optim.Adam(model.parameters()).step()
    assert "in the optimizer phase" in caught.value.__notes__[0]
    layerclock._frameworks.torch.optimizers.close_abandoned()


def test_other_errors_get_no_note():
    with pytest.raises(RuntimeError) as caught:
        layerclock.instrument(net(), costs=True)(torch.ones(2, 3))
    assert not hasattr(caught.value, "__notes__")


def test_the_probe_does_the_work_that_it_claims_and_draws_no_random_number():
    probe, state = TorchProbe(None), torch.get_rng_state()
    trials = list(probe.products("float32", 64))
    model = stack(
        **{str(i): Calling(lambda _, x, run=x.run: run() or x) for i, x in enumerate(trials)}
    )
    with torch.no_grad():
        assert [row.forward_flops for row in counted(model)] == [each.amount for each in trials]
    assert len(trials) == 2
    assert [*probe.products("no such type", 64), *probe.products("bool", 64)] == []
    assert torch.equal(torch.get_rng_state(), state)


def test_decoding_is_not_scaled_from_the_prompt():
    model = layerclock.instrument(stack(last=Calling(lambda _, x: x[:, -1] @ X[:4])), costs=True)
    with torch.no_grad():
        for tokens in (10, 1, 1, 1):
            model(torch.ones(8, tokens, 4))
    assert layerclock.report(model)["last"].forward_flops == PRODUCT


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_scripted_part_is_counted_as_a_whole():
    profile = counted(stack(first=nn.Linear(4, 4), part=torch.jit.script(net())))
    assert flops_of(profile["part"]) == (2 * PRODUCT, 4 * PRODUCT)


def test_a_compiled_layers_small_ops_count_as_one_without_their_temporaries():
    def op(name, source, result):
        made = Op(0, f"aten::{name}", "", "", "")
        tensors = [Operand("dense", [4], "float32", x, 16, 16) for x in (source, result)]
        made.arguments, made.results = tensors[:1], tensors[1:]
        return made

    first, second = Payer("forward", (1,)), Payer("forward", (2,))
    ops = [op("exp", 1, -1), op("neg", -1, -2), op("tanh", -2, -3), op("relu", -2, 2)]
    found = [
        (payer, *([x.storage for x in part] for part in kernels.accesses(each)))
        for each, payer in program_ops.fused(list(zip(ops, [first] * 3 + [second], strict=True)))
    ]
    assert found == [(first, [1], [-2, -3]), (second, [-2], [2])]
