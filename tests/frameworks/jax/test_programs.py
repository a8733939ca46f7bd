"""The user's own jitted step: what is timed, what stays as it was, and what is said if not."""

import pickle
import re
import socket
import subprocess
import sys
import threading

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax_models import TRAININGS, LinenTraining, NnxNet, NnxTraining, X, counts, loss_of

import layerclock
from layerclock import LayerclockError
from layerclock._frameworks.jax import marked_copy, programs
from layerclock._frameworks.xla import hlo, marking
from layerclock._frameworks.xla.graph import NO_KERNEL


@pytest.fixture(params=TRAININGS)
def make(request):
    return TRAININGS[request.param]


def steps_in(model, mode=None):
    profile = layerclock.report(model, mode)
    return profile.step.count + (0 if profile._only_warmup else profile.warmup)


@pytest.fixture
def optimised():
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.mark.parametrize(("library", "every"), [("nnx", 1), ("linen", 1), ("equinox", 2)])
def test_it_trains_bit_for_bit_as_an_untouched_twin_does(optimised, library, every):
    make = TRAININGS[library]
    twin, training = make(), make()
    expected = [twin.step() for _ in range(6)]
    layerclock.instrument(training.model, every=every)
    np.testing.assert_array_equal([training.step() for _ in range(6)], expected)
    for ours, theirs in zip(training.arrays(), twin.arrays(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    profile = layerclock.report(training.model)  # in Equinox, the model after the last step
    assert (profile.mode, profile.execution, profile.fused) == ("train", "xla", True)
    assert (profile.batch_shape, profile.notes[every - 1 :], profile._run.steps) == ((8, 4), (), 6)
    assert all([profile.phases.loss, profile.phases.optimizer, profile["head"].backward])
    assert (profile["head"].params, profile["head"].output_shape) == (20, (8, 4))


def test_the_paths_are_those_of_the_weights():
    training = NnxTraining()
    layerclock.instrument(training.model), training.step()
    parts = [f"blocks/{n}{x}" for n in "01" for x in ("", "/up", "/norm", "/drop", "/down")]
    assert list(counts(training.model)) == ["blocks", *parts, "head"]
    assert layerclock.report(training.model)["blocks/0/up"].type == "Linear"


def test_blocks_under_linens_jit_keep_their_own_rows():
    training = LinenTraining()
    layerclock.instrument(training.model), training.step()
    parts = [f"{block}{x}" for block in "ab" for x in ("", "/up", "/Dropout_0", "/down")]
    assert counts(training.model) == dict.fromkeys([*parts, "head"], (1, True, True))


def test_the_marked_program_has_the_kernels_of_the_untouched_one(monkeypatch):
    def kernels(serialised):
        module = hlo.Module.FromString(serialised)
        (entry,) = (each for each in module.computations if each.id == module.entry_computation_id)
        found = (each for each in entry.instructions if each.opcode not in NO_KERNEL)
        return sorted((each.opcode, *each.shape.dimensions) for each in found)

    training, seen, mark = LinenTraining(), [], marking.mark
    compiled = training.jitted.lower(training.state, X).compile()
    (untouched,) = compiled.runtime_executable().hlo_modules()
    monkeypatch.setattr(marking, "mark", lambda x, *rest: (seen.append(x), mark(x, *rest))[1])
    layerclock.instrument(training.model), training.step()
    assert kernels(seen[0]) == kernels(untouched.as_serialized_hlo_module_proto()) != []


def test_pytrees_checkpoints_and_exports_are_unchanged():
    def observed():
        structure, state = nnx.split(model)
        predict = jax.jit(lambda state, x: nnx.merge(structure, state, copy=True)(x))
        lowered = predict.lower(state, X)
        names = re.findall(r'op_name="([^"]*)"', lowered.compile().as_text())
        exported = jax.export.export(predict)(state, X).mlir_module_serialized
        weights = pickle.dumps(
            jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(model, nnx.Param)))
        )
        assert b"layerclock" not in exported
        return structure, jax.tree.structure(model), weights, lowered.as_text(), names

    (model := NnxNet()).eval()
    before = observed()
    layerclock.instrument(model)
    nnx.jit(lambda model, x: model(x))(model, X)
    assert observed() == before
    assert steps_in(model) == 1


def test_a_step_that_was_compiled_before_is_timed(make):
    training = make()
    training.step(), training.step()
    layerclock.instrument(training.model)
    training.step(), training.step()
    assert steps_in(training.model) == 2


def test_a_step_that_is_compiled_ahead_of_time_is_timed_or_named():
    training, twin = LinenTraining(), LinenTraining()
    early = training.jitted.lower(training.state, X).compile()
    layerclock.instrument(training.model)
    _, state = early(training.state, X)
    with pytest.raises(LayerclockError, match=r"'jit\(step\)' was lowered ahead of time"):
        layerclock.report(training.model)
    late = training.jitted.lower(state, X).compile()
    for _ in range(3):
        loss, state = late(state, X)
    assert (steps_in(training.model), "layerclock" in late.as_text()) == (3, False)
    assert "ahead of time" in layerclock.report(training.model).notes[0]
    layerclock.remove(training.model)
    assert loss == [twin.step() for _ in range(4)][-1]


def test_a_model_of_other_sizes_is_not_timed(make):
    model, other = layerclock.instrument(make().model), make(width=8)
    other.step()
    with pytest.raises(LayerclockError, match="same class and sizes"):
        layerclock.report(model)
    with pytest.raises(LayerclockError, match="not instrumented"):
        layerclock.report(other.model)


def test_a_layer_that_is_replaced_in_place_keeps_its_row():
    model = layerclock.instrument(NnxNet())
    predict = nnx.jit(lambda model, x: model(x))
    predict(model, X)
    model.head = nnx.Sequential(nnx.Linear(4, 2, rngs=nnx.Rngs(0)))
    predict(model, X), predict(model, X)
    assert counts(model)["head/layers/0"] == (1, True, False)
    assert layerclock.report(model)["head"].type == "Sequential"


def test_without_jit_the_report_says_what_to_do():
    (model := layerclock.instrument(NnxNet())).eval()
    model(X)
    with pytest.raises(LayerclockError, match=r"op by op.*Put jax\.jit around the whole step"):
        layerclock.report(model)
    jitted = nnx.jit(lambda model: model(X).sum())
    nnx.grad(jitted)(model)
    with pytest.raises(LayerclockError, match=r"with jax\.grad inside it"):
        layerclock.report(model)
    jitted(model), jitted(model)
    (note,) = layerclock.report(model).notes
    assert (steps_in(model), note.startswith("Calls under grad or vmap outside")) == (2, True)


def test_with_jit_disabled_training_goes_on():
    with jax.disable_jit():
        model = layerclock.instrument(eqx.nn.Linear(4, 4, key=jax.random.key(0)))
        with layerclock.step():
            jax.jit(lambda model: model(X[0]))(model)
        with pytest.raises(LayerclockError, match=r"without jax\.jit"):
            layerclock.report(model)


def test_short_tracebacks_lose_no_names():
    training = LinenTraining()
    layerclock.instrument(training.model)
    with jax._src.config.include_full_tracebacks_in_locations(False):
        training.step()
    assert layerclock.report(training.model).fused


def test_the_loop_does_not_wait_and_the_report_does():
    model = layerclock.instrument(eqx.nn.Linear(256, 256, key=jax.random.key(0)))

    @jax.jit
    def step(model, x, turns):
        return jax.lax.fori_loop(0, turns, lambda _, x: jnp.tanh(x @ x), jax.vmap(model)(x))

    def run(turns):
        with layerclock.step():
            return step(model, np.eye(256, dtype="float32"), turns)

    run(0).block_until_ready()
    results = [run(500) for _ in range(3)]
    assert not results[-1].is_ready()
    assert (steps_in(model), results[-1].is_ready()) == (4, True)


def test_a_block_joins_several_programs_into_one_step():
    model, optimizer = eqx.nn.Linear(4, 4, key=jax.random.key(0)), optax.adam(0.1)
    moments = optimizer.init(layerclock.instrument(model))
    gradient = jax.jit(jax.grad(lambda model: loss_of(jax.vmap(model)(X))))
    update = jax.jit(lambda gradients, moments: optimizer.update(gradients, moments))
    update(gradient(model), moments)
    layerclock.reset(model)
    for _ in range(4):
        with layerclock.region("load"):
            pass
        with layerclock.step():
            gradient(model)
            with layerclock.region("update"):
                _, moments = update(gradient(model), moments)
    profile = layerclock.report(model)
    assert (steps_in(model), profile._run.batch_size, profile.notes) == (4, 16, ())
    assert counts(model) == {"load": (1, True, False), "update": (1, True, True)}
    assert profile.phases.optimizer.count == profile.step.count == 3


def test_with_every_a_region_joins_each_timed_step():
    model = layerclock.instrument(eqx.nn.Linear(4, 4, key=jax.random.key(0)), every=5)
    step = jax.jit(lambda model: jax.vmap(model)(X))
    for _ in range(21):
        with layerclock.region("load"):
            pass
        step(model)
    profile = layerclock.report(model)
    assert (profile["load"].forward.count, profile["load"].calls, profile.step.count) == (4, 1, 4)


def test_the_regions_of_a_loading_thread_stay_out_of_the_steps():
    def load():
        with layerclock.region("augment"):
            pass

    training = NnxTraining()
    layerclock.instrument(training.model)
    for _ in range(3):
        with layerclock.step():
            (thread := threading.Thread(target=load)).start(), thread.join()
            training.step()
    profile = layerclock.report(training.model)
    assert (steps_in(training.model), "augment" in profile) == (3, False)
    assert profile.notes[0].startswith("The region 'augment' ran outside")


@pytest.mark.parametrize("how", ["jit", "block", "shard_map", "pmap"])
def test_a_sharded_step_has_replicas_and_its_collectives_are_the_reduce_phase(how):
    mesh, whole, split = Mesh(jax.devices(), "data"), PartitionSpec(), PartitionSpec("data")
    model = eqx.filter(
        eqx.nn.Sequential([eqx.nn.Linear(4, 4, key=jax.random.key(0))] * 2), eqx.is_array
    )
    gradient = jax.grad(lambda model, x: jnp.tanh(jax.vmap(model)(x)).sum())
    x = jax.device_put(X, NamedSharding(mesh, split))
    if how == "shard_map":
        step = jax.jit(jax.shard_map(gradient, mesh=mesh, in_specs=(whole, split), out_specs=whole))
    elif how == "pmap":
        summed = lambda *args: jax.lax.psum(gradient(*args), "data")  # noqa: E731
        step, x = jax.pmap(summed, "data", in_axes=(None, 0)), X.reshape(2, 4, 4)
    else:
        step = jax.jit(gradient)
    expected = jax.tree.leaves(step(model, x))
    layerclock.instrument(model)
    for _ in range(6):
        with layerclock.step() if how == "block" else jax.named_scope("step"):
            results = jax.tree.leaves(step(model, x))
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
    profile = layerclock.report(model)
    assert sorted(each.device for each in profile.replicas) == ["CPU:0", "CPU:1"]
    for each in profile.replicas:
        assert each.phases.reduce.count == each["layers/0"].backward.count == each.step.count >= 4


@pytest.mark.parametrize("fused", [False, True])
def test_layers_can_be_kept_apart(fused):
    training = NnxTraining()
    layerclock.instrument(training.model, fused=fused), training.step(), training.step()
    profile = layerclock.report(training.model)
    assert (profile.fused, any(row.fused_with for row in profile)) == (fused, fused)


def test_a_program_that_hides_a_layer_is_compiled_again_with_its_layers_apart(monkeypatch):
    def mark(module, source, number):
        module, findings = original(module, source, number)
        findings.hides_layers = True
        return module, findings

    original, training = marking.mark, LinenTraining()
    monkeypatch.setattr(marking, "mark", mark)
    layerclock.instrument(training.model), training.step(), training.step()
    assert (layerclock.report(training.model).fused, steps_in(training.model)) == (False, 2)


@pytest.mark.parametrize("broken", [lambda *_: 1 / 0, lambda *_: (b"\x08", marking.Findings())])
def test_a_program_that_cannot_be_marked_runs_untouched(monkeypatch, complaints, broken):
    twin, training = LinenTraining(), LinenTraining()
    expected = [twin.step() for _ in range(3)]
    monkeypatch.setattr(marking, "mark", broken)
    layerclock.instrument(training.model)
    assert [training.step() for _ in range(3)] == expected
    assert "The compiled function 'step' runs untimed" in complaints.pop()


def test_after_a_fault_training_goes_on_and_instrument_resumes(monkeypatch, complaints):
    training = LinenTraining()
    layerclock.instrument(training.model)
    with monkeypatch.context() as broken:
        broken.setattr(marked_copy, "Description", lambda *_, **__: 1 / 0)
        training.step(), training.step(), training.step()
    assert "Timing stopped after an internal error" in complaints.pop()
    layerclock.instrument(training.model), training.step(), training.step()
    assert steps_in(training.model) == 2


def test_another_model_keeps_the_fast_path(monkeypatch):
    calls, call = [], programs._program_of
    monkeypatch.setattr(programs, "_program_of", lambda x: (calls.append(x), call(x))[1])
    layerclock.instrument(eqx.nn.Linear(4, 4, key=jax.random.key(0)))
    other, step = eqx.nn.Linear(4, 2, key=jax.random.key(0)), jax.jit(lambda model: model(X[0]))
    calls.clear()
    step(other), step(other), step(other)
    assert len(calls) == 1


def test_the_users_own_error_is_unchanged():
    training = NnxTraining()
    layerclock.instrument(training.model)
    with pytest.raises(TypeError, match="dot_general requires"):
        training.step(X[:, :3])
    training.step(), training.step()
    assert counts(training.model)["head"] == (1, True, True)


SCRIPT = """
import sys, jax, equinox, layerclock
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
model = equinox.nn.Linear(4, 4, key=jax.random.key(0))
step = jax.jit(lambda model, x: model(x))
for is_timed in (True, False, True):
    jax.clear_caches()
    start = layerclock._core.position()
    if is_timed:
        layerclock.instrument(model)
    step(model, jax.numpy.ones(4)).block_until_ready()
    assert (layerclock._core.position() > start) == is_timed
    assert not is_timed or layerclock.report(model).step.count == 1
    layerclock.remove(model)
"""


def test_the_persistent_cache_never_mixes_marked_and_unmarked_programs(tmp_path):
    subprocess.run([sys.executable, "-c", SCRIPT, tmp_path], check=True)
    names = [each.name for each in tmp_path.iterdir()]
    assert any("lambda" in name for name in names)
    assert not any(re.search(r"layerclock\d", name) for name in names)


WORKER = """
import sys, jax, numpy, equinox, layerclock
from jax.sharding import Mesh, NamedSharding, PartitionSpec
jax.config.update("jax_cpu_collectives_implementation", "gloo")
jax.distributed.initialize(f"127.0.0.1:{sys.argv[1]}", 2, int(sys.argv[2]))
model = jax.tree.map(numpy.asarray, equinox.nn.Linear(4, 4, key=jax.random.key(0)))
layerclock.instrument(model, save_to="p.json")
split = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
x = jax.make_array_from_process_local_data(split, numpy.ones((2, 4), "float32"))
step = jax.jit(jax.grad(lambda model, x: (jax.vmap(model)(x) ** 2).sum()))
for _ in range(4):
    step(model, x)
layerclock.remove(model)
"""


def test_each_process_of_a_job_saves_its_own_steps(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    with socket.create_server(("127.0.0.1", 0)) as free:
        command = [sys.executable, "-c", WORKER, str(free.getsockname()[1])]
    workers = [subprocess.Popen([*command, rank], cwd=tmp_path) for rank in "01"]
    assert [each.wait(200) for each in workers] == [0, 0]
    profiles = [layerclock.load(tmp_path / f"p.rank{rank}of2.json") for rank in "01"]
    assert [(each.step.count, each.phases.reduce.count) for each in profiles] == [(3, 3)] * 2


def test_an_older_jax_gets_one_sentence(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.10.1")
    with pytest.raises(
        LayerclockError, match=r"^layerclock needs JAX 0.10.2 or later, and this is"
    ):
        layerclock.instrument(NnxNet())
