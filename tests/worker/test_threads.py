import threading

from msgflow.worker.threads import Threads


def test_work_beyond_the_limit_waits_for_one_of_the_same_threads_even_after_close():
    pool, go, done, ran_on = Threads(2), threading.Event(), threading.Semaphore(0), set()

    def work():
        go.wait(30)
        ran_on.add(threading.current_thread())
        done.release()

    for _ in range(20):
        pool.start(work)
    pool.close()
    go.set()
    assert all(done.acquire(timeout=30) for _ in range(20))
    assert len(ran_on) <= 2
    for thread in ran_on:
        thread.join(30)
        assert not thread.is_alive()
