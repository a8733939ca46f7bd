"""Work outside a call of the model, nested phases, long steps, and what the notes say."""

import contextlib

import pytest
from drivers import Dense, net
from observing import PATHS, Spy, both_passes, counts, nested, steps_in, trained

import layerclock
from layerclock import LayerclockError, _core, region
from layerclock._analysis import steps
from layerclock._analysis.collector import collector

CUT = "Layers were called from outside the model"


def test_layers_that_are_called_in_turn_from_outside_make_one_step(driver):
    model = layerclock.instrument(driver.build(nested()))
    driver.train(model, 4, forward=lambda x: model.head(model.block(model.first(x))))
    profile = layerclock.report(model)
    assert counts(model) == dict.fromkeys(PATHS, (1, 3, 3))
    assert (profile.mode, profile.dropped) == ("train", 0)
    assert [note.startswith(CUT) for note in profile.notes] == [True][driver.steps_are_programs :]


@pytest.mark.parametrize("is_before", [False, True])
def test_a_layer_that_is_called_beside_the_model_joins_its_step(driver, is_before):
    model = layerclock.instrument(driver.build(net(lambda x, a, b: a(x), a=Dense(), b=Dense())))
    driver.train(model, 4, forward=lambda x: model(model.b(x)) if is_before else model.b(model(x)))
    assert (counts(model), steps_in(model)) == ({"a": (1, 3, 3), "b": (1, 3, 3)}, 4)


def test_a_layer_that_is_called_again_from_outside_starts_a_step(eager):
    spy = Spy(eager)
    model = spy.instrument(nested(spy.tap))
    for _ in range(5):
        eager.predict(model.block.inner)
    profile = layerclock.report(model)
    assert (profile.mode, steps_in(model), spy.payers["inner"][0]) == (
        "predict",
        5,
        "forward block/inner",
    )
    assert (counts(model)["block"], counts(model)["block/inner"]) == ((0, 4, 0), (1, 4, 0))


def test_every_times_the_same_steps_of_all_such_layers(driver):
    model = layerclock.instrument(driver.build(nested()), every=5)
    driver.train(model, 21, forward=lambda x: model.head(model.block(model.first(x))))
    assert (counts(model), layerclock.report(model).dropped) == (dict.fromkeys(PATHS, (1, 4, 4)), 0)


def test_another_model_is_not_timed(driver):
    model = layerclock.instrument(driver.build(nested()))
    position = _core.position()
    driver.train(driver.build(nested()))
    assert _core.position() == position
    driver.train(model)
    assert steps_in(model) == 3


@pytest.mark.parametrize(("every", "timed"), [(1, 20), (5, 4)])
def test_a_region_between_step_blocks_joins_the_next(eager, every, timed):
    model = layerclock.instrument(eager.build(nested()), every=every)
    for _ in range(21):
        with region("load"):
            pass
        with layerclock.step():
            eager.predict(model)
    profile = layerclock.report(model)
    assert (counts(model)["load"], profile.step.count) == ((1, timed, 0), timed)
    assert (profile["load"].note, profile.notes) == (None, ())


def test_a_region_that_joins_no_step_is_named(eager):
    model = trained(eager, nested(), around=layerclock.step)
    with region("save"):
        pass
    (note,) = layerclock.report(model).notes
    assert note.startswith("The region 'save' ran outside the timed steps")


@pytest.mark.parametrize("around", [contextlib.nullcontext, layerclock.step])
def test_an_optimizer_that_steps_within_the_backward_pass(eager, around):
    spy = Spy(eager)
    update = eager.optimizer_step(lambda: spy.note("update", 0))

    def tap(x):
        return eager.watched(spy.tap("layer")(x), forward=int, backward=update)

    eager.train(spy.instrument(net(a=Dense(tap))), around=around)
    assert spy.payers == {"update": ["optimizer", None], "layer": both_passes("a")}


def test_an_optimizer_within_an_optimizer(eager):
    spy = Spy(eager)
    inner = eager.optimizer_step(lambda: spy.note("inner", 0))
    outer = eager.optimizer_step(lambda: (inner(), spy.note("outer", 0)))
    model = spy.instrument(nested())
    with layerclock.step():
        eager.train(model, 1)
        outer()
        spy.note("after", 0)
    assert [payer for payer, _ in spy.payers.values()] == ["optimizer", "optimizer", "other"]


@pytest.mark.parametrize("around", [contextlib.nullcontext, layerclock.step])
def test_a_long_step_is_timed_in_bounded_memory(eager, monkeypatch, around):
    """Each call fills a tenth of the recorder with records of nobody."""
    monkeypatch.setattr(steps, "MAX_STEP_RECORDS", 8)
    filler, held = [0, 0, 0] * (_core.CAPACITY // 10), []

    def loop(x, cell):
        for _ in range(14):
            x = cell(x)
            _core.write(filler, 0)
            held.extend(each.step.size for each in threads.values() if each.step)
        return x

    spy = Spy(eager)
    model = spy.instrument(net(loop, cell=Dense()))
    threads = spy.session.journal.cutter._threads
    collector.collect()
    eager.train(model, around=around)
    profile = layerclock.report(model)
    assert (counts(model), profile.dropped, profile.events) == ({"cell": (14, 2, 2)}, 0, ())
    assert max(held) <= 8
    assert sum(t.total for t in profile.phases.values() if t) == pytest.approx(profile.step.total)


def test_a_layer_that_returns_its_input_says_so(driver):
    model = trained(driver, net(a=Dense(), skip=net(), b=Dense()))
    assert layerclock.report(model)["skip"].note == "returns its input, so it has no backward pass"


def cause_of_no_step(model):
    with pytest.raises(LayerclockError, match="No step of") as caught:
        layerclock.report(model)
    return str(caught.value).partition("timed. ")[2]


def test_no_step_has_the_cause_that_was_seen(eager):
    model = layerclock.instrument(eager.build(nested()))
    assert "first." in cause_of_no_step(model)
    assert "torch.compile" not in cause_of_no_step(model) and "traced" not in cause_of_no_step(
        model
    )
    with region("load"):
        pass
    assert cause_of_no_step(model).startswith("Only regions have run")
    layerclock.reset(model)
    with pytest.raises(ZeroDivisionError), layerclock.step():
        eager.predict(model)
        assert cause_of_no_step(model).startswith("Its first step is still under way")
        _ = 1 / 0
    assert cause_of_no_step(model) == "Every step that began (1) was ended by an exception."
