"""A fastai learner on generated data: four training batches and two validation batches an epoch."""

import itertools
import subprocess
import sys

import pytest
import torch

pytest.importorskip("fastai")

from fastai.callback.schedule import fine_tune  # noqa: F401
from fastai.callback.training import GradientAccumulation
from fastai.data.core import DataLoaders
from fastai.learner import (
    Callback,
    CancelBatchException,
    CancelEpochException,
    CancelFitException,
    CancelStepException,
    Learner,
    load_learner,
)
from torch import nn

import layerclock
from layerclock._frameworks.torch.fastai import callback
from layerclock.fastai import ProfileCallback

TRAIN = [
    "train_batch",
    "train_pred",
    "train_loss",
    "train_backward",
    "train_step",
    "train_zero_grad",
]
VALID = ["valid_batch", "valid_pred", "valid_loss"]


@pytest.fixture
def learner(tmp_path):
    return new_learner(tmp_path)


def new_learner(path):
    torch.manual_seed(0)
    pairs = list(zip(torch.randn(12, 4), torch.randn(12, 1), strict=True))
    loaders = DataLoaders.from_dsets(pairs[:8], pairs[8:], bs=2, shuffle=False, num_workers=0)
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    groups = lambda model: [list(part.parameters()) for part in model]  # noqa: E731
    return Learner(loaders, model, nn.MSELoss(), splitter=groups, path=path)


def counts(learner):
    return {name: len(seconds) for name, _, seconds in learner.my_profile.get_stats()}


def expected(fits, epochs, **others):
    whole = {"fit": fits} | dict.fromkeys(("epoch", "train", "valid"), epochs)
    return whole | dict.fromkeys(TRAIN, 4 * epochs) | dict.fromkeys(VALID, 2 * epochs) | others


def raising(error, event, when):
    calls = itertools.count()

    def hook(_):
        if next(calls) == when:
            raise error

    return Callback(**{event: hook})


def test_before_any_fit_every_line_has_no_data(learner, capsys):
    assert learner.to_my_profile() is learner
    learner.my_profile.print_stats()
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[0] for line in lines] == ["fit", "epoch", "train", *TRAIN, "valid", *VALID]
    assert all(line.endswith(" has no data") for line in lines)
    assert learner.my_profile.get_stats("train_zero_grad") == ("train_zero_grad", 4, [])


def test_counts_accumulate_over_fit_and_fine_tune_and_training_is_the_same(learner, tmp_path):
    plain = new_learner(tmp_path)
    for each in (plain, learner.to_my_profile().to_my_profile()):
        each.fit(2)
        each.fine_tune(1)
    assert counts(learner) == expected(fits=3, epochs=4)
    assert all(map(torch.equal, plain.model.parameters(), learner.model.parameters()))

    profile = learner.my_profile.profile
    assert (profile.step.count, profile["1"].backward.count, profile["0"].backward.count) == (
        15,
        15,
        11,
    )
    assert [name for name, timing in profile.phases.items() if not timing] == ["reduce", "metrics"]
    assert profile.callbacks.count == 16
    assert layerclock.report(learner, "test").step.count == 7
    profile.save(tmp_path / "p.json")
    assert (
        layerclock.load(tmp_path / "p.json").lifecycle.get_stats() == learner.my_profile.get_stats()
    )


def test_reset_clears_as_each_fit_starts_but_validating_is_no_fit(learner):
    learner.to_my_profile(reset=True).fit(2)
    learner.fit(1)
    learner.validate()
    learner.get_preds()
    assert counts(learner) == expected(fits=1, epochs=1)
    assert learner.my_profile.profile.step.count == 4
    learner.my_profile.reset = False
    learner.fit(1)
    assert counts(learner) == expected(fits=2, epochs=2)


def test_clear_stats(learner):
    learner.to_my_profile().fit(1)
    learner.my_profile.clear_stats("train_pred")
    assert counts(learner) == expected(1, 1, train_pred=0)
    learner.my_profile.clear_stats()
    assert set(counts(learner).values()) == {0}
    for method in ("print_stats", "get_stats", "clear_stats"):
        with pytest.raises(layerclock.UnknownNameError, match="train_zero_grad"):
            getattr(learner.my_profile, method)("zero_grad")


def test_each_span_holds_its_own_work_and_no_callbacks(learner, monkeypatch):
    now = [0]

    def spending(seconds, function=lambda *_: None):
        def spend(*args, **kwargs):
            now[0] += seconds
            return function(*args, **kwargs)

        return spend

    learner.to_my_profile().create_opt()
    monkeypatch.setattr(callback, "perf_counter", lambda: now[0])
    learner.my_profile._spans._clock = lambda: now[0]
    learner.model.forward = spending(1, learner.model.forward)
    learner.loss_func = spending(2, learner.loss_func)
    learner.model[0].weight.register_hook(spending(4))
    learner.opt.step, learner.opt.zero_grad = spending(8), spending(16)
    events = (
        "after_pred",
        "after_loss",
        "before_backward",
        "after_backward",
        "before_step",
        "after_step",
    )
    learner.fit(1, cbs=Callback(**dict.fromkeys((*events, "after_batch"), spending(100))))
    seconds = [set(learner.my_profile.get_stats(name)[2]) for name in TRAIN]
    assert seconds == [{631}, {1}, {2}, {4}, {8}, {16}]
    assert learner.my_profile.profile.callbacks.median == 100


def test_gradient_accumulation(learner):
    learner.to_my_profile().fit(1, cbs=GradientAccumulation(4))
    assert counts(learner) == expected(1, 1, train_step=2, train_zero_grad=2)
    profile = learner.my_profile.profile
    assert (profile.phases.backward.count, profile.phases.optimizer.count) == (3, 2)


def short(train, valid):
    return dict(zip(TRAIN, train, strict=True)) | dict.fromkeys(VALID, valid)


@pytest.mark.parametrize(
    ("error", "event", "changes"),
    [
        (CancelStepException, "before_step", {"train_step": 7}),
        (CancelBatchException, "before_batch", dict.fromkeys(TRAIN, 7)),
        (CancelBatchException, "after_pred", short([8, 8, 7, 7, 7, 7], 4)),
        (CancelEpochException, "after_loss", short([5, 6, 6, 5, 5, 5], 2) | {"valid": 1}),
        (
            CancelFitException,
            "after_batch",
            short([2] * 6, 0) | {"epoch": 1, "train": 1, "valid": 0},
        ),
    ],
)
def test_cancelling_in_the_second_batch(learner, error, event, changes):
    learner.to_my_profile().fit(2, cbs=raising(error, event, 1))
    assert counts(learner) == expected(1, 2) | changes
    assert learner.my_profile.profile["0"].calls == 1


def test_an_exception_keeps_what_had_finished(learner):
    with pytest.raises(ZeroDivisionError):
        learner.to_my_profile().fit(2, cbs=raising(ZeroDivisionError("x"), "before_backward", 5))
    learner.fit(1)
    assert counts(learner) == expected(1, 2) | short([9, 10, 10, 9, 9, 9], 4)
    assert learner.my_profile.profile.step.count == 8


def test_an_exported_learner_needs_no_layerclock(learner, tmp_path):
    learner.splitter = nn.Module.parameters
    loaders, learner.dls.new_empty = learner.dls, DataLoaders  # plain lists cannot empty themselves
    learner.to_my_profile().fit(1)
    learner.export()
    assert b"layerclock" not in (tmp_path / "export.pkl").read_bytes()
    loaded = load_learner(tmp_path / "export.pkl")
    assert torch.equal(loaded.model[0].weight, learner.model[0].weight)
    loaded.dls = loaders
    assert torch.equal(loaded.get_preds()[0], learner.get_preds()[0])
    learner.fit(1)
    assert counts(learner) == expected(2, 2)


def test_the_four_functions_take_a_learner(learner):
    callbacks = list(learner.cbs)
    layerclock.instrument(learner, only="1").fit(1)
    assert [row.path for row in layerclock.report(learner)] == ["1"]
    layerclock.reset(learner)
    assert set(counts(learner).values()) == {0}
    layerclock.remove(learner)
    assert list(learner.cbs) == callbacks


def test_the_callback_for_one_fit_of_a_compiled_model(learner):
    learner.model = torch.compile(learner.model, backend="eager")
    learner.splitter = nn.Module.parameters
    learner.fit(1, cbs=(timer := ProfileCallback()))
    assert len(timer.get_stats("train_step")[2]) == 4
    assert timer.profile.execution == "inductor"


def test_the_module_imports_on_its_own():
    code = "import layerclock.fastai, fastai.learner as l; assert l.Learner.to_my_profile"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_work_and_the_optimizers_time_and_state_are_by_layer(learner):
    learner.create_opt()
    callbacks = learner.opt.cbs
    learner.fit(1, cbs=(timer := ProfileCallback(costs=True)))
    row = timer.profile["0"]
    assert (row.forward_flops, row._memory.optimizer) == (2 * 2 * 4 * 4, 2 * 80)
    assert row.optimizer._estimated == 0
    assert learner.opt.cbs is callbacks
