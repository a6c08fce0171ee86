"""The threads that copy a large cache."""

import threading

import pytest

from dynshape._serve.copying import Copiers


def test_each_name_is_taken_once_and_by_several_threads():
    meeting, done = threading.Barrier(2, timeout=30), []

    def work(name):
        meeting.wait()
        done.append(name)

    Copiers(2).share(work, "abcd")
    assert sorted(done) == list("abcd")


def test_one_thread_does_it_alone():
    threads = set()
    Copiers(1).share(lambda name: threads.add(threading.current_thread()), "abcd")
    assert threads == {threading.current_thread()}


def test_the_error_of_a_helper_reaches_the_caller():
    meeting, caller = threading.Barrier(2, timeout=30), threading.current_thread()

    def work(name):
        meeting.wait()
        if threading.current_thread() is not caller:
            raise MemoryError

    with pytest.raises(MemoryError):
        Copiers(2).share(work, "ab")


def test_a_caller_does_not_wait_for_a_helper_that_is_busy():
    copiers, done = Copiers(2), []
    meeting = threading.Barrier(3, timeout=30)
    other = threading.Thread(
        target=copiers.share, args=[lambda name: (meeting.wait(), meeting.wait()), "ab"]
    )
    other.start()
    meeting.wait()
    copiers.share(done.append, "cd")
    meeting.wait()
    other.join()
    assert done == ["c", "d"]
