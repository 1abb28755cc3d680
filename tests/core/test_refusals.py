import pytest


def test_the_keeper_survives_truncated_and_malformed_requests(build):
    accepted, refused, hung_up = map(int, build("address").run("fuzz", 1, 150))
    assert min(accepted, refused, hung_up) > 300


@pytest.mark.parametrize(
    "what",
    ["processes", "queues", "blocks", "references", "subscriptions", "segments", "messages", "GPUs", "tasks"],
)
def test_a_limit_is_refused_by_name_and_the_domain_goes_on(build, what):
    build("address").run("limit", what)


@pytest.mark.parametrize("what", ["queues", "events", "lent tensors", "pools", "event loops"])
def test_a_stated_limit_can_be_reached(build, what):
    build("plain").run("limit", what)


@pytest.mark.parametrize("difference", ["version", "user", "namespace"])
def test_a_process_that_cannot_share_the_lock_is_refused_by_name(build, difference):
    build("address").run("stranger", difference)


def test_a_build_with_another_layout_is_refused_by_name(build):
    build("plain").run("stranger", "build", keeper=build("address").keeper)
