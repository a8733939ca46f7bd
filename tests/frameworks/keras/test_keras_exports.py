"""Real runs, saved and opened by the program that each format is for."""

import pstats

import pytest
import tensorflow as tf
from made_up import contents
from support import NESTED_PATHS, X, Y, fit, nested_model
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorflow.tsl.profiler.protobuf import xplane_pb2
from traces import tracks_of

import layerclock


def test_pstats_counts_a_region_in_the_loss_once(tmp_path):
    def loss(y, prediction):
        with layerclock.region("distance"):
            return tf.abs(y - prediction)

    model = nested_model()
    model.compile("sgd", loss, jit_compile=False)
    fit(layerclock.instrument(model))
    profile = layerclock.report(model)
    profile.save(tmp_path / "p.prof")
    stats = pstats.Stats(str(tmp_path / "p.prof"))
    assert ("forward", 0, "distance") in stats.stats
    assert stats.total_tt == pytest.approx(profile.step.total)


def test_a_real_trace_nests_in_floating_point(tmp_path):
    model = layerclock.instrument(nested_model())
    fit(model, epochs=3)
    layerclock.report(model).save(tmp_path / "p.trace.json")
    (spans,) = tracks_of(tmp_path / "p.trace.json").values()
    assert [name for *_, name in spans].count("block/inner") == 2 * 8


def scalars_in(folder):
    events = EventAccumulator(str(folder), {"tensors": 0}).Reload()
    return {
        tag: {each.step: float(tf.make_ndarray(each.tensor_proto)) for each in events.Tensors(tag)}
        for tag in events.PluginTagToContent("scalars")
    }


def test_tensorboard_gets_each_epochs_own_mean(tmp_path):
    timer = layerclock.Callback(log_dir=tmp_path)
    fit(nested_model(), epochs=3, callbacks=[timer], validation_data=(X, Y))
    scalars = scalars_in(tmp_path)
    assert {f"layerclock_backward/{path}" for path in NESTED_PATHS} <= set(scalars)
    for tag, timing in [
        ("layerclock_forward/block/inner", timer.profile["inner"].forward),
        ("layerclock_phase/optimizer", timer.profile.phases.optimizer),
        ("layerclock_time/step", timer.profile.step),
    ]:
        epochs = [timing.samples[:3], timing.samples[3:7], timing.samples[7:]]
        expected = {epoch: 1e3 * sum(each) / len(each) for epoch, each in enumerate(epochs)}
        assert scalars[tag] == pytest.approx(expected, rel=1e-5)


def test_tensorboard_with_a_window_and_with_evaluate(tmp_path):
    model = nested_model()
    fit(model, epochs=3, callbacks=[layerclock.Callback(log_dir=tmp_path / "fit", steps=(4, 8))])
    assert list(scalars_in(tmp_path / "fit")["layerclock_time/step"]) == [1]
    model.evaluate(X, Y, 2, 0, callbacks=[layerclock.Callback(log_dir=tmp_path / "test")])
    assert list(scalars_in(tmp_path / "test")["layerclock_forward/head"]) == [0]


def test_a_bad_log_dir_is_refused_before_training(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(layerclock.LayerclockError, match="cannot be written to"):
        fit(nested_model(), callbacks=[layerclock.Callback(log_dir=tmp_path / "file" / "logs")])


def test_layers_are_spans_in_tensorflows_profiler(tmp_path, execution):
    model = layerclock.instrument(nested_model(execution), fused=False)
    fit(model)
    with tf.profiler.experimental.Profile(str(tmp_path)):
        for _ in range(2):
            with tf.profiler.experimental.Trace("outer"):
                model.train_on_batch(X[:2], Y[:2])
    (path,) = tmp_path.rglob("*.xplane.pb")
    spans = {}
    for plane in xplane_pb2.XSpace.FromString(path.read_bytes()).planes:
        for event in (event for line in plane.lines for event in line.events):
            times = event.offset_ps, event.offset_ps + event.duration_ps
            spans.setdefault(plane.event_metadata[event.metadata_id].name, []).append(times)
    chain = ["outer", "backward", "block (backward)", "block/inner (backward)"]
    assert [len(spans[name]) for name in ("outer", "head (forward)")] == [2, 2]
    for start, end in spans[chain[-1]]:
        for name in chain[:-1]:
            assert any(outer <= start and end <= its_end for outer, its_end in spans[name]), name


def test_a_real_profile_is_read_back_whole(tmp_path):
    model = layerclock.instrument(nested_model(), every=2)
    fit(model, epochs=3, validation_data=(X, Y))
    profile = layerclock.report(model)
    profile.save(tmp_path / "p.json")
    assert contents(layerclock.load(tmp_path / "p.json")) == contents(profile)
