import functools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.core.build import Build


@pytest.fixture(scope="session")
def build(tmp_path_factory):
    """Gives the build of one variant: "plain", "address" (with UBSan and low limits) or "thread"."""
    with ThreadPoolExecutor(1) as builder:
        # A future remembers an error too, so a broken build is not tried again by every test.
        begin = functools.cache(lambda name: builder.submit(Build, name, tmp_path_factory.mktemp(name)))
        yield lambda variant: begin(variant).result()
