from tarry.worker.jobs.appetite import Appetite


def test_worker_takes_few_until_it_has_got_through_more():
    appetite = Appetite()
    assert appetite.first_take(busy=0, now=0) == 2
    appetite.took(50, now=0)
    assert appetite.first_take(busy=50, now=0.01) == 2
    assert appetite.first_take(busy=10, now=0.02) == 40
    assert appetite.first_take(busy=0, now=1) == 2
