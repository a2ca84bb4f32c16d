from proxy_core.endpoints.health import Health, State


def test_an_engine_that_never_answered_is_starting_not_down():
    health = Health()
    health.failed("refused")
    assert (health.state, health.reason) == (State.STARTING, "refused")


def test_a_refusal_counts_at_once_and_silence_only_three_times_running():
    health = Health()
    health.answered()
    health.failed("refused")
    assert health.state is State.DOWN
    for _ in range(2):
        health.answered()
        health.stayed_silent("slow")
        health.stayed_silent("slow")
        assert health.state is State.UP
    health.stayed_silent("slow")
    assert (health.state, health.reason) == (State.DOWN, "slow")
