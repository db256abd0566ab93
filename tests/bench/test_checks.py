from tests.bench.checks import Run, Sample, figures, miscount, order


def test_the_benchmark_notices_broken_order_and_wrong_counts():
    first, second, other = Run("a", 0, 0, 1), Run("a", 1, 1, 2), Run("b", 0, 0.5, 1.5)
    assert order([second, other, first]) == "kept"
    assert order([first, second._replace(began=0.9)]) == "broken: overlaps"
    assert order([first._replace(began=3, ended=4), second]) == "broken: out of order"
    assert order([first, second._replace(n=2)]) == "broken: out of order"
    assert order([]) == "nothing ran"

    assert miscount([first, second, other], deleted=3) is None
    assert miscount([first, first, other], deleted=3) == "deleted 1 messages that it had not handled"
    assert miscount([first, first, other], deleted=2) == "ran 1 messages again"
    assert figures(Sample(10, 1, 500, 70), Sample(12, 1.5, 1500, 270)) == {"rate": 500, "cpu_ms": 0.5, "requests": 0.2}
