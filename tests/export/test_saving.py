"""Our own format: read back whole, and refused in one line where it is not ours."""

import codecs
import dataclasses
import json
import os
import random
from pathlib import Path

import pytest
from made_up import contents, gpu_profile_of, profile_of

import layerclock
from layerclock import LayerclockError
from layerclock._export import loading, schema

SAMPLES = Path(__file__).parents[1] / "saved"
COSTS = {"data": 1, "forward a": 2, "forward a/層": 3, "backward a/層": 4, "optimizer": 5}


def with_odd_rows():
    profile = profile_of(COSTS)
    first = dataclasses.replace(
        profile.layers[0], output_shape=((None, 2), None, ()), name="\ud800"
    )
    return dataclasses.replace(profile, layers=(first, *profile.layers[1:]))


@pytest.fixture
def saved(tmp_path):
    profile_of(COSTS).save(path := tmp_path / "p.json")
    return path


@pytest.mark.parametrize(
    "make",
    [
        with_odd_rows,
        lambda: gpu_profile_of(("forward a", 0.1, 4), ("backward a", 0.3, 8, 3)),
        lambda: layerclock.merge([profile_of(COSTS), profile_of(COSTS | {"data": 9})]),
    ],
)
def test_a_profile_is_read_back_whole(tmp_path, make):
    profile = make()
    profile.save(tmp_path / "p.json")
    loaded = layerclock.load(str(tmp_path / "p.json"))
    assert contents(loaded) == contents(profile)
    assert str(loaded) == str(profile)


@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
def test_the_sample_of_each_version_opens(version):
    profile = layerclock.load(SAMPLES / f"version_{version}.json")
    assert (profile.model, profile.mode, profile.batch_shape) == ("net", "train", (8, 4))
    assert [row.path for row in profile] == ["a", "a/層"]
    assert (profile["a"].forward.median, profile["a"].forward_self.median) == (0.005, 0.002)
    assert profile["層"].backward_self.samples == (0.004,) * 2
    assert (profile.step.count, profile.phases.optimizer.total) == (2, 0.01)
    assert (len(profile.events), profile.bootstraps, profile["a"].bootstraps) == (16, None, None)
    assert len(profile.lifecycle.get_stats()) == 12


def test_the_replicas_of_version_1_open(tmp_path):
    data = json.loads((SAMPLES / "version_1.json").read_bytes())
    (tmp_path / "p.json").write_text(json.dumps(data | {"replicas": [data, data]}))
    assert [
        each["層"].forward.median for each in layerclock.load(tmp_path / "p.json").replicas
    ] == [0.003] * 2


def test_what_is_saved_today_is_the_latest_version(tmp_path):
    """If this fails, the format has changed, and needs a new version and a new sample."""
    profile_of(COSTS, steps=2).save(tmp_path / "p.json")
    sample = SAMPLES / f"version_{schema.VERSION}.json"
    assert json.loads((tmp_path / "p.json").read_bytes()) == json.loads(sample.read_bytes())


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=4).replace("\n", "\r\n").encode(),
        lambda text: b"\n" + json.dumps(json.loads(text, parse_int=float), sort_keys=True).encode(),
    ],
    ids=["bom", "utf-16", "indented with crlf", "sorted, with 1.0 for 1"],
)
def test_an_editors_copy_loads_the_same(saved, resave):
    expected = contents(layerclock.load(saved))
    saved.write_bytes(resave(saved.read_text("utf-8")))
    assert contents(layerclock.load(saved)) == expected


def refusal(path):
    with pytest.raises(LayerclockError) as caught:
        layerclock.load(path)
    assert "\n" not in str(caught.value)
    assert repr(str(path)) in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: b"\x89PNG\r\n", "not a layerclock profile"),
        (lambda data: b'{"traceEvents": []}', "not a layerclock profile"),
        (lambda data: b'{"layerclock profile":' + b"[" * 10**6, "not a layerclock profile"),
        (lambda data: data.replace(b'"version":5', b'"version":99'), "version 99.*Upgrade"),
        (lambda data: data.replace(b'"version":5', b'"version":"2"'), "no valid version"),
        (lambda data: data.replace(b'"depth":2', b'"depth":"x"'), r"layers\[1\].depth should be"),
        (lambda data: data.replace(b'"median":0.015', b'"median":NaN'), "step.median should be"),
        (lambda data: data.replace(b'"median":0.015', b'"median":-1'), "step.median.*0 or more"),
        (lambda data: data.replace(b'"samples":[', b'"samples":[-1,'), "samples.*0 or more"),
        (lambda data: data.replace(b'"version":5', b'"version":' + b"9" * 400), "no valid version"),
        (lambda data: data.replace(b'"depth":2', b'"depth":1200'), "depth should be.* to 400"),
        (lambda data: data.replace(b'"path":"a"', b'"path":""'), "path should be a name"),
        (lambda data: data.replace(b'"net"', b'"%b"' % (b"x" * 10**6)), "at most 100,000"),
        (lambda data: b"[" + b"{}," * 4_000_000, "over 4,000,000 lists and objects"),
        (lambda data: data.replace(b'"mode"', b'"mood"'), "lacks 'mode'"),
        (lambda data: data.replace(b'"mode":', b'"mode"'), "not valid JSON at line 1"),
        (lambda data: data.replace("層".encode(), b"\xe9"), "not UTF-8"),
    ],
)
def test_a_bad_file_gets_its_cause(saved, edit, words):
    saved.write_bytes(edit(saved.read_bytes()))
    with pytest.raises(LayerclockError, match=words):
        layerclock.load(saved)
    refusal(saved)


def test_a_file_cut_anywhere_is_called_so(saved):
    data = saved.read_bytes().rstrip()
    inside_a_character = data.index("層".encode()) + 1
    for size in [
        *range(1, 40),
        inside_a_character,
        *random.Random(0).sample(range(40, len(data)), 200),
    ]:
        saved.write_bytes(data[:size])
        assert "cut short" in refusal(saved), size


def test_a_missing_file_a_folder_and_an_oversized_file(tmp_path):
    with pytest.raises(FileNotFoundError, match="does not exist"):
        layerclock.load(tmp_path / "none.json")
    assert "Is a directory" in refusal(tmp_path)
    with open(tmp_path / "large.json", "wb") as file:
        file.truncate(loading.MAX_BYTES + 1)
    assert "too large" in refusal(tmp_path / "large.json")


def test_no_damage_gets_past_loading_only_to_break_the_table_or_an_export(saved):
    rng, text = random.Random(1), saved.read_text("utf-8")
    for _ in range(150):
        holder = data = json.loads(text)
        while True:
            key = rng.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (isinstance(holder[key], dict | list) and holder[key]) or rng.random() < 0.2:
                break
            holder = holder[key]
        holder[key] = rng.choice([None, 0, -1, 1e300, "", "a", [], {}, [None], True])
        saved.write_text(json.dumps(data))
        try:
            profile = layerclock.load(saved)
        except LayerclockError:
            continue
        assert str(profile) and str(layerclock.compare(profile, profile))
        for suffix in (".html", ".prof", ".trace.json", ".csv"):
            profile.save(saved.with_suffix(suffix))


def test_a_failed_save_leaves_the_old_file(saved, monkeypatch):
    def disk_full(_):
        raise OSError(28, "No space left on device")

    old = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(LayerclockError, match="No space left on device"):
        profile_of({"forward b": 1}).save(saved)
    assert saved.read_bytes() == old
    assert list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_a_link_and_the_files_permissions(saved):
    saved.chmod(0o640)
    (link := saved.with_name("LINK.JSON")).symlink_to(saved)
    profile_of({"forward b": 1}).save(link)
    assert link.is_symlink()
    assert saved.stat().st_mode & 0o777 == 0o640
    assert "b" in layerclock.load(saved)


def test_a_bad_destination(tmp_path):
    with pytest.raises(ValueError, match=r"names no format\. Use \.csv"):
        profile_of(COSTS).save(tmp_path / "p.txt")
    with pytest.raises(LayerclockError, match="there is no folder"):
        profile_of(COSTS).save(tmp_path / "none" / "p.json")


def test_the_deepest_tree_that_loads_can_be_shown_in_every_format(saved):
    data = json.loads(saved.read_bytes())
    levels = range(1, schema.MAX_DEPTH + 1)
    rows = [data["layers"][0] | {"path": "/".join("a" * n), "depth": n} for n in levels]
    saved.write_text(json.dumps(data | {"layers": rows + rows[:2]}))
    profile = layerclock.load(saved)
    assert len({row.path for row in profile}) == len(rows) + 2
    assert "Median step" in str(profile.table())
    for suffix in (".html", ".prof", ".csv"):
        profile.save(saved.with_suffix(suffix))


def test_a_lead_may_be_negative(saved):
    data = json.loads(saved.read_bytes())
    saved.write_text(json.dumps(data | {"lead": data["step"] | {"median": -1e-6}}))
    assert layerclock.load(saved)._lead.median == -1e-6


def test_too_little_memory_is_one_line(saved, monkeypatch):
    monkeypatch.setattr(json, "loads", lambda _: bytes(2**62))
    assert "needs more memory" in refusal(saved)
