"""Work between steps."""

import threading

from interrupts import interrupted_at

from layerclock._runtime.chores import Chore


def test_after_ctrl_c_at_any_moment_another_thread_can_run_a_chore():
    threads = []
    chore = Chore(lambda: threads.append(threading.get_ident()), seconds=1, share=1)
    for moment in range(1, interrupted_at(0, chore.run) + 1):
        interrupted_at(moment, chore.run)
        threads.clear()
        (thread := threading.Thread(target=chore.run)).start()
        thread.join()
        assert threads == [thread.ident], moment
