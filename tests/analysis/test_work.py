"""FLOPs, bytes, memory and the optimizer's time by layer, from made-up steps.

At the made-up roofline, a millisecond is 100 MFLOP, 10 MB or 100 launches.
"""

import pytest
from made_up import Script, script_of

from layerclock._analysis.headroom import Accounts
from layerclock._analysis.ledger import Ledger, Tensor
from layerclock._model.records import Payer
from layerclock._model.work import Bandwidth, Memory, Roofline

M = 10**6
A, B = (Payer("forward", (row,)) for row in (0, 1))
BACK_A, BACK_B = (Payer("backward", (row,), backward=True) for row in (0, 1))


def whole(*tensors):
    return [(each, each.bytes) for each in tensors]


def test_a_temporary_is_traffic_but_need_not_move():
    ledger, (batch, temporary, result) = Ledger(), map(Tensor, (1, 20, 300))
    ledger.op(A, whole(batch), whole(temporary))
    ledger.op(A, whole(temporary, batch), whole(result))
    ledger.op(B, [(result, 100)], [])
    tallies = ledger.close("graph", None, None).tallies
    assert (tallies[0, False].bytes, tallies[0, False].traffic) == (301, 342)
    assert tallies[1, False].bytes == 100


def test_a_saved_tensor_is_the_first_layers_that_needs_it():
    ledger, weight = Ledger(), Tensor(4000, is_weight=True)
    batch, hidden, gradient = map(Tensor, (1, 20, 300))
    ledger.op(A, whole(batch, weight), whole(hidden))
    ledger.op(BACK_B, whole(hidden), whole(gradient))
    ledger.op(BACK_A, whole(gradient, hidden, batch, weight), [])
    ledger.keep_what_backward_reads()
    assert ledger.saved() == {0: 21}


@pytest.mark.parametrize(
    ("work", "bound", "efficiency"),
    [
        ((200 * M, 10 * M), "arithmetic", 0.5),
        ((10 * M, 10 * M), "memory", 0.25),
        ((0, M, 300), "launches", 0.025),  # a better kernel would not need them
        ((900 * M, M), "arithmetic", 1),
    ],
)
def test_the_limit_that_takes_longest_is_the_bound(work, bound, efficiency):
    profile = script_of({"forward a": 4}).count({"forward a": work}).profile()
    account = Accounts(profile).of([profile["a"]], own=True)
    assert (account.bound, profile["a"].efficiency) == (bound, pytest.approx(efficiency))
    assert account.lost == pytest.approx(0.004 * (1 - efficiency))


def test_a_layer_loses_no_more_than_its_total_in_the_table():
    script = Script(["a"])
    for forward, backward in [(1, 1), (1, 9), (9, 1)] * 2:  # the median of their sum is 10
        script.step({"forward a": forward, "backward a": backward})
    profile = script.count({"forward a": (50 * M, M), "backward a": (50 * M, M)}).profile()
    account = Accounts(profile).of([profile["a"]], own=True)
    assert (account.lost, profile["a"].efficiency) == pytest.approx((0.001, 0.5))


def test_bandwidth_falls_with_the_working_set():
    roofline = Roofline("", (), (Bandwidth(10, 900), Bandwidth(1000, 100)), 0)
    speeds = list(map(roofline.bandwidth, (0, 10, 100, 1000, 10**9)))
    assert speeds == pytest.approx([900, 900, 300, 100, 100])


def test_what_cannot_be_counted_hides_its_parents_figures_too():
    times = {"forward a": 1, "forward a/x": 1, "forward a/y": 1}
    work = {"forward a": (M, M), "forward a/x": (None, M), "forward a/y": (M, M)}
    profile = script_of(times).count(work).profile()
    assert [(row.forward_flops, row.efficiency is None) for row in profile] == [
        (None, True),
        (None, True),
        (M, False),
    ]
    assert profile["x"].note.endswith("the FLOPs of Mystery cannot be counted")


def test_a_layer_that_the_counted_step_did_not_call_is_not_free():
    profile = script_of({"forward a": 1, "forward b": 1}).count({"forward a": (M, M)}).profile()
    assert (profile["a"].forward_flops, profile["b"].forward_flops) == (M, None)


def test_the_nearest_count_is_scaled_to_the_median_batch():
    script = script_of({"forward a": 1, "backward a": 1}).weigh({"a": 64})
    for batch in (1, 4):
        work = {"forward a": (batch * M + 1, M), "backward a": (M, M)}
        script.count(work, saved={"a": 100}, shape=(batch, 4))
    profile = script.profile()
    row = profile["a"]
    assert (row.forward_flops, row.saved_bytes, row.param_bytes) == (8 * M + 2, 200, 64)
    assert profile._costs.is_estimate


def test_inference_holds_only_weights():
    script = script_of({"forward a": 1}, mode="predict").weigh({"a": Memory(4, 4, 8)})
    assert script.count({"forward a": (M, M)}).profile()["a"]._memory == Memory(4)


def test_updates_that_were_not_seen_share_the_rest_by_size():
    passes = {f"{each} {path}": 1 for each in ("forward", "backward") for path in "abc"}
    script = script_of(passes | {"forward frozen": 1, "optimizer a": 7, "optimizer": 4})
    profile = script.weigh({"a": 999, "b": 10, "c": 30, "frozen": 50}).profile()
    a, b, c, frozen = (row.optimizer for row in profile)
    assert [each.median for each in (a, b, c)] == pytest.approx([0.007, 0.001, 0.003])
    assert (a._estimated, b._estimated, frozen) == (0, b.total, None)
    assert profile.phases.optimizer.median == pytest.approx(0.011)
