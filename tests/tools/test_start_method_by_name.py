"""Libraries that take only a start method's name take "cump"."""

import functools
import importlib.util
import multiprocessing

import pytest

import cump
import cump.multiprocessing as mp
from tests.support.processes import in_fresh_interpreter


def needs(package):
    return pytest.mark.skipif(not importlib.util.find_spec(package), reason=f"needs {package}")


def in_cumps_worker():
    return isinstance(multiprocessing.current_process(), cump.Process)


def make_environment():
    import gymnasium

    environment = gymnasium.make("CartPole-v1").unwrapped
    environment.in_cumps_worker = in_cumps_worker
    return environment


@needs("gymnasium")
@in_fresh_interpreter
def test_gymnasiums_vector_environment():
    from gymnasium.vector import AsyncVectorEnv

    environments = AsyncVectorEnv([make_environment] * 2, context="cump")
    observations, _ = environments.reset(seed=5)
    assert observations[1].tolist() == make_environment().reset(seed=6)[0].tolist()
    assert environments.call("in_cumps_worker") == (True, True)
    environments.close()


@needs("stable_baselines3")
@in_fresh_interpreter
def test_stable_baselines_vector_environment():
    from stable_baselines3.common.vec_env import SubprocVecEnv

    environments = SubprocVecEnv([make_environment], start_method="cump")
    environments.seed(5)
    assert environments.reset()[0].tolist() == make_environment().reset(seed=5)[0].tolist()
    assert environments.env_method("in_cumps_worker") == [True]
    environments.close()


def describe(batch):
    return mp.collate(batch).tolist(), in_cumps_worker()


@needs("torch")
@in_fresh_interpreter
def test_torchs_loader():
    from torch.utils.data import DataLoader

    loader = functools.partial(DataLoader, range(4), 2, num_workers=1, collate_fn=describe)
    assert list(loader(multiprocessing_context="cump")) == [([0, 1], True), ([2, 3], True)]
