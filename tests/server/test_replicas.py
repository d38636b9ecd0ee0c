from benchmarks.gateway.replicas import trial


def test_every_answer_has_its_row_when_one_of_two_replicas_is_killed(postgres_url):
    result = trial(postgres_url, requests=200, clients=20)
    assert sum(result.answers_by_replica) == 200 and min(result.answers_by_replica) > 0
    assert result.answers_without_their_row == 0
    assert result.verified
