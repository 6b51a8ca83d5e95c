from longtail.run.state import EarlyStopping


def test_a_plateau_cuts_the_rates_and_the_next_one_stops():
    stopping = EarlyStopping(patience=2, max_cuts=1)
    verdicts = [stopping.judge(score).name for score in [1, 0, 2, 2, 1, 1, 3, 0, 0]]
    assert verdicts == ["KEEP", "WAIT", "KEEP", "WAIT", "CUT", "WAIT", "KEEP", "WAIT", "STOP"]
