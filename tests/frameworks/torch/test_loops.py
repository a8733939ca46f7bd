"""With no `step()`, a loop's steps run from the loader to the optimizer."""

import copy
import random

import pytest
import torch
from interrupts import interrupted_at
from torch import nn
from torch.utils.data import DataLoader
from torch_loops import Charges, Noting, net

import layerclock

X = torch.randn(2, 4)


def loader(batches, note=lambda _: None):
    return DataLoader(Noting(2 * batches, note), batch_size=2)


def train(model, batches, accumulated=1, note=lambda _: None, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    for index, x in enumerate(batches, 1):
        note("before")
        output = model(x)
        note("loss")
        output.square().mean().backward()
        if index % accumulated == 0:
            note("after")
            nn.utils.clip_grad_norm_((note("clip") or x for x in model.parameters()), 1.0)
            optimizer.step()
            optimizer.zero_grad()
        note("logging")


def evaluate(model, batches):
    with torch.no_grad():
        for x in batches:
            model(x)


def test_each_part_of_the_loop_is_in_its_phase():
    model, charges = layerclock.instrument(net()), Charges()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.register_step_pre_hook(lambda *_: charges.note("update"))
    train(model, loader(4, charges.note), note=charges.note, optimizer=optimizer)
    profile = layerclock.report(model)
    assert (profile.step_kind, profile.step.count, profile.warmup) == ("loop", 3, 1)
    assert (profile.notes, profile.dropped, profile.batch_shape) == ((), 0, (2, 4))
    assert charges.phases(profile) == {
        "fetch": "data",
        "before": "other",
        "loss": "loss",
        "after": "other",
        "clip": "optimizer",
        "update": "optimizer",
        "logging": None,
    }
    assert "from fetching its first batch" in " ".join(str(profile).split())


@pytest.mark.parametrize(
    "batches", [lambda n: loader(n), lambda n: [X] * n], ids=["loader", "list"]
)
@pytest.mark.parametrize(("every", "timed"), [(1, 12), (4, 3)])
def test_accumulation_makes_one_step_and_evaluation_stays_apart(batches, every, timed):
    model = layerclock.instrument(net(), every=every)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for steps in (7, 6):
        train(model, batches(3 * steps), accumulated=3, optimizer=optimizer)
        evaluate(model, batches(5))
    profile = layerclock.report(model)
    assert (profile.step_kind, profile["0"].calls, profile._run.batch_size) == ("loop", 3, 6)
    assert abs(profile.step.count - timed) <= (every > 1)
    assert (profile.notes, profile.dropped) == ((), 0)
    assert profile._run.spent("validation").seconds > 0
    evaluation = layerclock.report(model, "test")
    assert (evaluation.mode, evaluation["0"].calls, evaluation["0"].backward) == (
        "predict",
        1,
        None,
    )


def test_a_report_in_the_middle_of_a_step_leaves_it_out_and_loses_nothing():
    model = layerclock.instrument(net())
    counts = []

    def note(name):
        if name == "logging":
            counts.append(layerclock.report(model).step.count)

    train(model, loader(8), accumulated=2, note=note)
    assert counts[3:] == [1, 1, 2, 2, 3]


def test_a_loop_without_an_optimizer_keeps_its_calls():
    model = layerclock.instrument(net())
    for x in loader(4):
        model(x).sum().backward()
    profile = layerclock.report(model)
    assert (profile.step_kind, profile.step.count, profile.phases.data) == ("call", 3, None)


def test_a_step_block_has_the_data_and_zero_grad_that_lie_in_it():
    model, batches = layerclock.instrument(net()), iter(loader(3))
    for _ in range(3):
        with layerclock.step():
            model.zero_grad()
            model(next(batches)).sum().backward()
    profile = layerclock.report(model)
    assert profile.step_kind == "block"
    assert profile.phases.data.count == profile.phases.optimizer.count == 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_closure_is_not_the_optimizers_work(kind):
    model, charges = layerclock.instrument(net()), Charges()
    optimizer = kind(model.parameters(), 0.01)

    def closure():
        optimizer.zero_grad()
        charges.note("closure")
        (loss := model(X).square().mean()).backward()
        return loss

    for _ in loader(3):
        optimizer.step(closure)
    profile = layerclock.report(model)
    assert (profile.step.count, charges.phases(profile)) == (2, {"closure": "other"})


def test_two_optimizers_and_a_scaler_make_one_step():
    model, scaler = layerclock.instrument(net()), torch.amp.GradScaler("cpu")
    optimizers = [torch.optim.SGD(part.parameters(), 0.1) for part in (model[0], model[2])]
    for x in loader(4):
        scaler.scale(model(x).square().mean()).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    profile = layerclock.report(model)
    assert (profile.step.count, profile.phases.optimizer.count, profile.notes) == (3, 3, ())


def test_each_model_of_a_gan_has_the_steps_of_its_own_optimizer():
    maker, critic = (layerclock.instrument(net()) for _ in range(2))
    makers, critics = (torch.optim.SGD(each.parameters(), 0.1) for each in (maker, critic))
    for x in loader(6):
        fake = maker(x)
        (critic(x) - critic(fake.detach())).sum().backward()
        critics.step()
        critic(fake).sum().backward()
        makers.step()
    found = [layerclock.report(each) for each in (maker, critic)]
    assert [(each.step.count, each["0"].calls) for each in found] == [(5, 1), (5, 3)]


def test_an_optimizer_that_raises_leaves_nothing_open():
    model = layerclock.instrument(net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        train(model, loader(1), optimizer=optimizer)
    train(model, [X] * 3, optimizer=optimizer)
    assert layerclock.report(model).step.count == 2


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_after_ctrl_c_at_any_moment_the_next_steps_are_whole():
    model = layerclock.instrument(net())
    optimizer = torch.optim.SGD(model.parameters(), 0.0)

    def step():
        torch.set_grad_enabled(True)  # the optimizer itself may have been left halfway
        train(model, loader(1), optimizer=optimizer)

    step(), step()
    for moment in random.Random(0).sample(range(1, interrupted_at(0, step) + 1), 100):
        interrupted_at(moment, step)
        step()
        layerclock.reset(model)
        step(), step()
        profile = layerclock.report(model)
        assert (profile.step_kind, profile.step.count, profile["0"].calls) == ("loop", 2, 1), moment


def test_it_trains_as_an_untouched_twin_does_and_its_hooks_go():
    twin, fetch = net(), DataLoader.__iter__
    model = copy.deepcopy(twin)
    train(twin, loader(4), accumulated=2)
    train(layerclock.instrument(model), loader(4), accumulated=2)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)
    layerclock.remove(model)
    assert DataLoader.__iter__ is fetch
