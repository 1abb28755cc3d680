import pytest


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_the_allocator_agrees_with_a_model_of_ranges(build, seed):
    build("address").run("allocator-model", seed, 20_000)


def test_an_operation_costs_the_same_with_a_million_live_blocks_as_with_a_thousand(build):
    """The cost is the number of basic blocks run, so a search that only reads would show too."""
    few_mean, few_most = map(int, build("plain").run("allocator-cost", 1_000))
    many_mean, many_most = map(int, build("plain").run("allocator-cost", 1_000_000))
    assert 0 < many_mean <= 1.15 * few_mean
    assert many_most <= 1.15 * few_most
