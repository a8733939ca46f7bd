"""The native recorder."""

import numpy as np
import pytest

from layerclock import _core
from layerclock._model.records import Fault

CHANNEL = 2**30 + 1


def test_records_come_back_in_order():
    start = _core.position()
    _core.write([CHANNEL, 5, 6, CHANNEL, -2, 2**31 - 1], _core.MAX_THREAD_ID)
    records, end, lost = _core.read(start)
    assert (end, lost) == (start + 2, 0)
    assert [record[1:6] for record in records.tolist()] == [
        (CHANNEL, 5, 6, _core.MAX_THREAD_ID, 0),
        (CHANNEL, -2, 2**31 - 1, _core.MAX_THREAD_ID, 0),
    ]
    assert records["time"][0] <= records["time"][1]
    with pytest.raises(ValueError, match="triples"):
        _core.write([1, 2], 0)


def test_a_full_buffer_keeps_the_newest_and_counts_the_rest():
    start = _core.position()
    _core.write([n for i in range(_core.CAPACITY + 10) for n in (CHANNEL, i, 0)], 0)
    records, _, lost = _core.read(start)
    assert lost == 10
    np.testing.assert_array_equal(records["code"], np.arange(10, _core.CAPACITY + 10))


def test_without_a_driver_a_marker_on_a_stream_fails_quietly():
    start = _core.position()
    _core.write([0, 0, 0], 1, _core.stream_number(0))
    assert _core.harvest(start)[0]["fault"].tolist() == [Fault.DRIVER_ERROR]
