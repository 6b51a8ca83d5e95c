from longtail.run.state import EarlyStopping


def test_a_plateau_cuts_the_rates_and_the_next_one_stops():
    stopping = EarlyStopping(patience=2, max_cuts=1)
    verdicts = [stopping.judge(score).name for score in [1, 0, 2, 2, 1, 1, 3, 0, 0]]
    assert verdicts == ["KEEP", "WAIT", "KEEP", "WAIT", "CUT", "WAIT", "KEEP", "WAIT", "STOP"]


def test_slight_gains_are_kept_but_count_as_a_plateau():
    stopping = EarlyStopping(patience=2, max_cuts=1, min_gain=0.1)
    verdicts = [stopping.judge(score).name for score in [1, 1.05, 1.2, 1.25, 1.3, 1.2, 1.35]]
    assert verdicts == ["KEEP", "KEEP", "KEEP", "KEEP", "CUT", "WAIT", "STOP"]
    assert stopping.best == 1.35
    assert stopping.is_over
