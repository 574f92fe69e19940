from ratekeeper_server.memo import Budget, Memo


def test_a_spent_budget_keeps_the_first_comers_and_later_starts_afresh():
    budget = Budget(1000, turnover=2)
    first, second = Memo(budget), Memo(budget)
    for number in range(15):
        assert (first.keep(number, "a", 100), second.keep(number, "b", 100)) == ("a", "b")
    assert list(first) == list(second) == [0, 1, 2, 3, 4]

    first.keep("one too many", "a", 100)
    second.keep("new", "b", 100)
    assert (first, second) == ({}, {"new": "b"})


def test_results_that_are_turned_away_unweighed_also_bring_a_fresh_start():
    budget = Budget(1000)
    memo = Memo(budget)
    for number in range(100):
        if not budget.is_spent():
            memo.keep(number, "a", 400)

    assert 0 not in memo and len(memo) <= 2
