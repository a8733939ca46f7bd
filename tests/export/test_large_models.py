"""What a model with repeated blocks looks like: its table, verdict, chart and comparison."""

import pytest
from large_models import changed, model_of, script_for, transformer, transformer_layers
from made_up import Script, script_of

import layerclock
from layerclock._cli.main import main


def words(printable):
    return " ".join(str(printable).split())


def lines(table):
    text = str(table).partition("──\n")[2].partition("Times are")[0]
    return [" ".join(line.rstrip("█▏▎▍▌▋▊▉").split()) for line in text.splitlines() if line]


def test_a_large_model_prints_grouped():
    profile = transformer()
    assert lines(profile) == [
        "blocks/* ×12 Block 84.04 168.05 252.08 ±0% 70%",
        "├ blocks/*/attn ×12 Attention 36.00 72.00 108.00 ±0% 30%",
        "│ ├ qkv ×12 Linear 18.00 36.00 54.00 ±0% 15%",
        "│ └ (own) 18.00 36.00 54.00 ±0% 15%",
        "└ blocks/*/mlp ×12 Mlp 48.01 96.02 144.04 ±0% 40%",
        "├ fc1 ×12 Linear 24.00 48.00 72.00 ±0% 20%",
        "└ fc2 ×12 Linear 24.00 48.00 72.00 ±0% 20%",
        "head Linear 6.00 12.00 18.00 ±0% 5%",
        "optimizer 90.00 ±0% 25%",
    ]
    assert "Folded away: 12 layers doing nothing (12 Identity), <1% of the step." in words(profile)
    verdict = "Slowest: blocks/*/mlp ×12 (Mlp), at 144 ms, 40% of the step."
    assert words(profile).endswith(verdict)
    assert words(profile.table()).endswith(verdict)
    assert sum("Identity" in line for line in lines(profile.table())) == 12


def test_a_small_model_is_grouped_only_on_request(tmp_path, capsys):
    transformer(blocks=3).save(path := str(tmp_path / "p.json"))
    assert main(["show", path]) == 0
    assert "*" not in capsys.readouterr().out
    assert main(["show", path, "--group"]) == 0
    assert "blocks/*/mlp ×3 " in capsys.readouterr().out


def test_grouping_combines_with_the_other_views():
    profile = transformer()
    assert lines(profile.table(group=True, top=3))[:3] == [
        "blocks/*/mlp/fc1 ×12 Linear 24.00 48.00 72.00 ±0% 20%",
        "blocks/*/mlp/fc2 ×12 Linear 24.00 48.00 72.00 ±0% 20%",
        "blocks/*/attn (own) ×12 Attention 18.00 36.00 54.00 ±0% 15%",
    ]
    assert lines(profile.table(group=True, top=3))[3].startswith("38 other layers 24.0")
    assert [x.split()[0] for x in lines(profile.table(group=True, depth=2))[:2]] == [
        "blocks/*",
        "head",
    ]
    by_type = profile.table(by_type=True)
    assert lines(profile.table(group=True, by_type=True)) == lines(by_type)
    assert "Mlp 12 layers 0.01 0.02 0.04 <1%" in lines(by_type)
    assert "own time" in words(by_type)


def test_calls_are_not_taken_for_a_count_of_layers():
    profile = changed(transformer(), "head", calls=3)
    assert lines(profile)[-2].startswith("head (3 calls) ")
    assert lines(profile.table())[-2].startswith("head ×3 ")


def test_a_group_does_not_hide_one_slow_layer():
    text = words(transformer({"blocks/7/mlp/fc2": 6}))
    assert (
        "Out of line: blocks/7/mlp/fc2 takes 36 ms, where 11 others of the same shapes take 6 ms."
        in text
    )
    assert text.endswith("Of these, blocks/7/mlp alone takes 11% of the step.")
    text = words(transformer({"blocks/7/mlp/fc2": 100}))
    assert "Slowest: the backward pass of blocks/7/mlp/fc2 (Linear), at 400 ms" in text


def test_the_heaviest_part_is_chosen_before_a_layer_in_it_is_named():
    """Attention takes 108 ms, and the MLPs 144, of which the first layers take 101."""
    factors = {f"blocks/{n}/mlp/fc{k}": x for n in range(12) for k, x in ((1, 1.4), (2, 0.6))}
    assert "Slowest: blocks/*/mlp/fc1 ×12 (Linear), at 101 ms" in words(transformer(factors))


def test_a_layer_of_its_own_is_named_before_a_smaller_part_of_the_blocks():
    """As above, but the head's backward pass takes 114 ms."""
    factors = {f"blocks/{n}/mlp/fc{k}": x for n in range(12) for k, x in ((1, 1.4), (2, 0.6))}
    profile = model_of(transformer_layers(factors), {"backward head": 114})
    assert "Slowest: the backward pass of head (Linear), at 114 ms" in words(profile)


def test_the_slowest_are_shown_of_many_layers_with_no_repeats():
    names = [a + b for a in "abcdefgh" for b in "abcdefgh"]
    profile = model_of({name: ("Dense", 1 + (name == "cd")) for name in names})
    assert lines(profile)[0].startswith("cd ")
    assert lines(profile)[20].startswith("44 other layers")


def test_the_optimizer_is_blamed_on_the_embedding():
    costs = {"forward embed": 1, "forward fc": 10, "backward fc": 25, "backward embed": 3}
    fused = script_of(costs | {"optimizer": 61}, ["Embedding", "Dense"])
    profile = fused.weigh({"embed": 900, "fc": 100}).profile()
    assert lines(profile)[2:] == ["optimizer 61.00 ±0% 61%", "└ embed Embedding ~54.90 55%"]
    assert "61% of the step, of which ~90% is to update embed (Embedding)." in words(profile)
    assert "estimated from the size of its weights" in words(profile)
    apart = script_of(costs | {"optimizer embed": 40, "optimizer fc": 21}).profile()
    assert lines(apart)[3:] == ["├ embed Dense 40.00 ±0% 40%", "└ fc Dense 21.00 ±0% 21%"]
    assert "~" not in str(apart)


def test_the_optimizer_is_split_among_groups():
    script = script_for(transformer_layers(), {"optimizer": 90})
    script.weigh({f"blocks/{n}/mlp/fc1": 10 for n in range(12)} | {"head": 60})
    assert lines(script.profile())[-2:] == [
        "├ blocks/*/mlp/fc1 ×12 Linear ~60.00 17%",
        "└ head Linear ~30.00 8%",
    ]


@pytest.mark.parametrize("mode", ["predict", "train"])
def test_inference_has_its_tail(mode):
    script = Script(["a"])
    for cost in range(101):
        script.step({"forward a": 100 + cost * 37 % 101}, mode)
    tail = ", p95 195 ms, p99 199 ms" * (mode == "predict")
    assert f"Median step 150 ms{tail};" in words(script.profile())


def test_the_chart_has_a_bar_for_each_group():
    from matplotlib.figure import Figure

    transformer().plot(ax=(ax := Figure().subplots()))
    assert ax.get_yticklabels()[0].get_text() == "blocks/*/mlp/fc1 ×12"
    assert ax.patches[0].get_width() == pytest.approx(24)


def test_a_small_change_in_every_block_adds_up_to_a_regression():
    after = transformer({f"blocks/{n}/attn/qkv": 1.5 for n in range(12)})
    comparison = layerclock.compare(transformer(), after)
    assert comparison["blocks/3/attn/qkv"].within_noise
    assert comparison["blocks/*/attn/qkv"].change == pytest.approx(0.5)
    assert [each.name for each in comparison.regressions(0.4)] == ["blocks/*/attn/qkv"]
    assert "blocks/*/attn/qkv ×12 54 ms 81 ms +50% slower" in words(comparison)
    assert words(comparison).endswith(
        "The largest change is in blocks/*/attn/qkv ×12: 27 ms slower."
    )
    assert "blocks/3" not in str(comparison)


def test_a_change_in_one_block_is_named_below_its_group():
    text = words(layerclock.compare(transformer(), transformer({"blocks/7/mlp/fc2": 6})))
    assert "fc2 ×12 72 ms 102 ms +42% slower blocks/7/mlp/fc2 6 ms 36 ms +500% slower" in text
    assert text.endswith("The largest change is in blocks/7/mlp/fc2: 30 ms slower.")


def test_small_parts_of_a_steady_group_are_left_out_of_a_comparison():
    costs = {f"blocks/{n}/mlp/fc1": 0.3 for n in range(12)}
    text = words(layerclock.compare(transformer(costs), transformer(costs)))
    assert ("blocks/*/mlp/fc2 ×12" in text, "fc1" in text, "head" in text) == (True, False, True)


def test_a_long_path_is_folded_between_its_words_in_a_comparison():
    path = "encoder_of_documents_attention_over_tokens_projection_of_queries_before_scaling"
    profile = script_of({f"forward {path}": 5}, steps=6).profile()
    text = str(layerclock.compare(profile, profile))
    assert all(word in text for word in path.split("_"))
    assert path not in text


def test_groups_are_compared_over_the_blocks_that_both_sides_have():
    comparison = layerclock.compare(transformer(blocks=10), transformer())
    assert "blocks/*/mlp ×10 120 ms 120 ms +0% within noise" in words(comparison)
