"""Which layers are repeats, what they add up to, and which is out of line."""

import dataclasses
import fnmatch
import random

import pytest
from large_models import changed, model_of, transformer
from made_up import ODD_NAMES, Script

from layerclock._analysis.groups import added, groups_of, idle_groups
from layerclock._analysis.outliers import outliers_in


def counts(layers):
    profile = model_of({path: (kind, 1) for path, kind in layers.items()}, steps=1)
    return {each.label: each.count for each in groups_of(profile, True)}


def test_nested_blocks_are_repeats_and_their_numbered_parts_are_not():
    found = {each.label: each.count for each in groups_of(transformer())}
    parts = ["", "/attn", "/attn/qkv", "/drop", "/mlp", "/mlp/fc1", "/mlp/fc2"]
    assert found == {"blocks": 1, **{f"blocks/*{part}": 12 for part in parts}, "head": 1}


def test_stages_of_unlike_blocks():
    layers = {}
    for stage in (1, 2):
        layers[f"layer{stage}"] = "Sequential"
        for block in (0, 1):
            layers[f"layer{stage}/{block}"] = "Bottleneck"
            parts = ["conv1", "conv2", "conv3", *["downsample"] * (block == 0)]
            layers |= {f"layer{stage}/{block}/{part}": "Conv2d" for part in parts}
    assert counts(layers) == {
        "layer*": 2,
        "layer*/*": 4,
        **{f"layer*/*/conv{n}": 4 for n in (1, 2, 3)},
        "layer*/0/downsample": 2,
    }


def test_a_stage_with_an_identity_in_a_parts_place_is_still_a_repeat():
    layers = {}
    for stage, kind in enumerate(("Identity", "Merge", "Merge")):
        layers |= {f"s{stage}": "Stage", f"s{stage}/down": kind, f"s{stage}/mlp": "Mlp"}
    assert counts(layers) == {"s*": 3, "s0/down": 1, "s*/mlp": 3, "s*/down": 2}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (
            [
                f"stage_{stage}_block_{block}_{part}"
                for stage, blocks in enumerate((3, 3, 9, 3))
                for block in range(blocks)
                for part in ("depthwise", "pointwise_1", "pointwise_2")
            ],
            {f"stage_*_block_*_{x}": 18 for x in ("depthwise", "pointwise_1", "pointwise_2")},
        ),
        (
            [f"conv{s}_block{b}_{n}_conv" for s in (2, 3) for b in (1, 2) for n in (1, 2)]
            + ["conv2_block1_out"],
            {"conv*_block*_1_conv": 4, "conv*_block*_2_conv": 4, "conv2_block1_out": 1},
        ),
        ([f"fc{n}_{block}" for block in range(6) for n in (1, 2)], {"fc1_*": 6, "fc2_*": 6}),
        (["block1a_dw", "block2a_dw", "block2b_dw"], {"block*_dw": 3}),
        (["conv2d", *(f"conv2d_{n}" for n in range(1, 6))], {"conv2d*": 6}),
        (["fc1", "fc2", "conv1x1", "conv3x3"], {"fc1": 1, "fc2": 1, "conv1x1": 1, "conv3x3": 1}),
    ],
)
def test_flat_models(names, expected):
    assert counts(dict.fromkeys(names, "Dense")) == expected


def test_a_few_numbered_layers_are_repeats_only_if_their_shapes_agree():
    profile = model_of({f"fc{n}": ("Linear", 1) for n in (1, 2, 3)})
    assert [each.label for each in groups_of(profile, True)] == ["fc*"]
    assert len(groups_of(changed(profile, "fc3", params=10), True)) == 3


def test_numbers_that_go_on_from_block_to_block_are_matched_in_order():
    layers = {"mlp": "Mlp", "mlp/dense": "Dense", "mlp/dense_1": "Dense"}
    layers |= {"mlp_1": "Mlp", "mlp_1/dense_2": "Dense", "mlp_1/dense_3": "Dense"}
    assert counts(layers) == {"mlp*": 2, "mlp*/dense* #1": 2, "mlp*/dense_* #2": 2}


def test_one_list_of_several_types_has_a_label_for_each():
    layers = {str(n): ("Conv", "ReLU")[n % 2] for n in range(10)}
    assert counts(layers) == {"* (Conv)": 5, "* (ReLU)": 5}


@pytest.mark.parametrize("seed", range(10))
def test_any_model_is_divided_with_no_row_lost_or_counted_twice(seed):
    draw = random.Random(seed)
    stems = ["{}", "block_{}", "fc{}", "a{}_b{}", "k{}x3", "x{}b", "same", *ODD_NAMES[-3:]]

    def below(parent, depth):
        for stem in draw.sample(stems, 2):
            for number in range(draw.randint(1, 5)):
                yield (path := parent + stem.format(number, draw.randrange(2)))
                if depth and draw.random() < 0.4:
                    yield from below(f"{path}/", depth - 1)

    profile = model_of({path: (draw.choice("AAAB"), 1) for path in below("", 2)}, steps=1)
    groups = groups_of(profile, True)
    assert sorted(row.path for x in groups for row in x.rows) == sorted(x.path for x in profile)
    assert len({each.label for each in groups}) == len(groups)
    for each in groups:
        inner = sum(child.weight() for child in each.children)
        assert each.weight() == pytest.approx(each.weight("_both_self") + inner)
        glob = each.label.split(" (")[0].split(" #")[0]
        assert all(fnmatch.fnmatchcase(row.path, glob) for row in each.rows)
    assert "Slowest: " in str(profile.table(group=True))


def test_a_sum_has_the_median_of_each_steps_sum():
    script = Script(["a", "b", "c"])
    for a, b in [(1, 9), (9, 1), (1, 1), (1, 9), (9, 1)]:
        script.step({"forward a": a, "forward b": b} | ({"forward c": 10} if a == b else {}))
    profile = script.profile()
    both = added([profile["a"], profile["b"]], "forward", profile)
    assert (both.median, both.total) == pytest.approx((0.010, 0.042))
    seldom = added([profile["a"], profile["c"]], "forward", profile)
    assert (seldom.median, seldom.samples) == (pytest.approx(0.001 + 0.010 / 5), ())


def test_only_layers_that_do_nothing_are_idle():
    costs = {"forward fc": 100, "forward skip": 0.1, "forward drop": 0.1, "forward relu": 0.1}
    costs |= {"forward logs": 5, "forward scale": 0.1, "backward relu": 0.1, "backward fc": 100}
    paths = ["fc", "skip", "drop", "relu", "logs", "scale", "unused", "tied"]
    types = ["Linear", "Identity", "Dropout", "ReLU", "Logger", "Rescaling", "Dropout", "Linear"]

    def idle(costs, mode):
        script = Script(paths, types)
        script.execution = "eager"
        profile = changed(script.step(costs, mode).profile(), "tied", params=4)
        for path in ("drop", "relu", "logs"):
            profile = changed(profile, path, _returns_input=True)
        return {each.label for each in idle_groups(groups_of(profile), profile)}

    assert idle(costs, "train") == {"skip", "drop", "unused"}
    forward = {what: time for what, time in costs.items() if what.startswith("forward")}
    assert idle(forward, "predict") == {"skip", "drop", "unused"}


def outliers(profile):
    return [
        (x.row.path, round(x.seconds / x.usual, 1))
        for x in outliers_in(groups_of(profile), profile)
    ]


def test_the_layer_that_is_out_of_line_is_named_and_not_its_block():
    assert outliers(transformer()) == []
    assert outliers(transformer({"blocks/7/mlp/fc2": 10})) == [("blocks/7/mlp/fc2", 10)]
    assert outliers(transformer({"blocks/7/mlp/fc2": 1.3})) == []


def test_a_block_that_is_slow_throughout_is_named_once():
    parts = ("attn", "attn/qkv", "mlp/fc1", "mlp/fc2")
    assert outliers(transformer({f"blocks/3/{part}": 2 for part in parts})) == [("blocks/3", 2)]


@pytest.mark.parametrize(
    ("path", "fact"),
    [("l7", {"params": 5}), ("l7", {"output_shape": (9,)}), ("l6", {"output_shape": (9,)})],
)
def test_a_layer_of_other_shapes_is_not_out_of_line(path, fact):
    profile = model_of({f"l{n}": ("Dense", 9 if n == 7 else 1) for n in range(70)})
    profile = dataclasses.replace(
        profile, layers=tuple(dataclasses.replace(x, output_shape=(4,)) for x in profile)
    )
    assert outliers(profile) == [("l7", 9)]
    assert outliers(changed(profile, path, **fact)) == []
