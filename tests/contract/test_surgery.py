"""A row is a path in the model as it is now, and time that was recorded stays visible."""

import pytest
from drivers import Dense, net
from observing import PATHS, counts, nested, trained

import layerclock
from layerclock._frameworks.dispatch import framework_for


def notes(model):
    return {
        row.path: row.note.split(",")[0].split(":")[0]
        for row in layerclock.report(model)
        if row.note
    }


def test_a_new_layer_takes_over_the_row_of_its_path(eager):
    model = trained(eager, nested())
    eager.put(model, "head", Dense())
    eager.put(model.block, "inner", Dense())
    eager.train(model, 2)
    assert counts(model) == dict.fromkeys(PATHS, (1, 4, 4))
    assert notes(model) == dict.fromkeys(("head", "block/inner"), "was replaced")
    layerclock.reset(model)
    eager.train(model, 2)
    assert (counts(model), notes(model)) == (dict.fromkeys(PATHS, (1, 2, 2)), {})


def test_only_follows_the_path(driver):
    if driver.name in ("linen", "equinox"):
        pytest.skip("its modules cannot be changed in place")
    model = layerclock.instrument(driver.build(nested()), only="head")
    driver.put(model, "head", Dense())
    driver.train(model)
    assert (counts(model), notes(model)) == ({"head": (1, 2, 2)}, {})


def test_a_layer_that_is_gone_keeps_its_time_until_reset(eager):
    model = trained(eager, nested())
    eager.delete(model, "block")
    eager.put(model, "extra", Dense())
    eager.train(model, 3)
    gone = dict.fromkeys(PATHS[1:4], (1, 2, 2))
    assert counts(model) == {"first": (1, 5, 5), "head": (1, 5, 5), "extra": (1, 3, 3)} | gone
    assert notes(model) == dict.fromkeys(gone, "is no longer in the model")
    layerclock.reset(model)
    eager.train(model)
    assert list(counts(model)) == ["first", "head", "extra"]


def test_a_layer_that_is_wrapped_moves_down(eager):
    model = trained(eager, nested())
    wrapper = net(lambda x, head, lora: head(x) + lora(x), head=model.head, lora=Dense())
    eager.put(model, "head", wrapper)
    eager.train(model, 2)
    added = {"head/head": (1, 2, 2), "head/lora": (1, 2, 2)}
    assert counts(model) == dict.fromkeys(PATHS, (1, 4, 4)) | added


def test_a_new_container_of_the_same_layers_keeps_their_rows(eager):
    model = trained(eager, nested())
    eager.put(model, "block", net(inner=model.block.inner))
    eager.train(model, 2)
    assert counts(model) == dict.fromkeys(PATHS, (1, 4, 4)) | {"block/last": (1, 2, 2)}
    assert "block/inner" not in notes(model)


def test_a_layer_is_replaced_in_a_container_that_is_never_called(eager):
    model = trained(eager, net(lambda x, box: box.a(x), box=net(a=Dense())))
    for _ in range(2):
        eager.put(model.box, "a", Dense())
        eager.train(model, 1)
    assert counts(model) == {"box": (0, 4, 4), "box/a": (1, 4, 4)}


def test_two_layers_that_swap_places(eager):
    """A difference: PyTorch names a layer by its attribute, and the others by the layer itself."""
    model = trained(eager, net(lambda x, a, b: a(x), a=Dense(), b=Dense()))
    model.a, model.b = model.b, model.a
    eager.train(model, 3)
    by_attribute, by_name = {"a": (1, 5, 5), "b": (0, 0, 0)}, {"a": (1, 2, 2), "b": (1, 3, 3)}
    assert counts(model) == (by_attribute if eager.name == "torch" else by_name)


@pytest.mark.parametrize("new_names", [False, True])
def test_a_layer_that_is_made_anew_for_each_step_takes_no_more_memory(eager, new_names):
    model = trained(eager, net(kept=Dense(), made=Dense()))
    session, name, sizes = framework_for(model).sessions[id(model)], "made", []
    for number in range(90):
        eager.delete(model, name)
        eager.put(model, name := f"made_{number}" if new_names else name, Dense())
        eager.train(model, 1)
        caller = session.replicas[0].attribution.in_layer(model)
        held = (session.tree.timed_paths(), session.journal.payers, caller._children)
        sizes.append([*map(len, held)])
        assert len(caller.native or ()) <= len(caller._children)
    assert sizes[-1] == sizes[-20]
    assert sum(steps for path, (_, steps, _) in counts(model).items() if path != "kept") == 92


def test_depth_comes_from_the_tree_and_not_from_a_slash_in_a_name(eager):
    if eager.name in ("keras", "module"):
        pytest.skip("it allows no / in a name")
    model = trained(eager, net(**{"a": Dense(), "a/b": Dense()}), 3, {"depth": 1})
    profile = layerclock.report(model)
    assert [(row.depth, row.forward.count) for row in profile] == [(1, 2), (1, 2)]
    assert "└" not in str(profile.table()).partition("\noptimizer")[0]  # which has its own lines
    assert "(own)" not in str(profile.table(sort="total"))
