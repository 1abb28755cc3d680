"""The examples run as their docstrings say, and give the right answers."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.forum.test_notebook import run_notebook
from tests.support.gpu import why_no_gpu
from tests.support.processes import PATIENCE, ROOT, fresh_environment, run_python

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.usefixtures("torch")


def assert_service_answered(output, device):
    for index, model in enumerate(["pitch", "loudness", "onset"]):
        assert output.count(f"worker {index} serves {model} on {device}") == 1, output
    assert output.splitlines()[-3:] == [
        "{'pitch': [220, 440], 'loudness': [-3, -20], 'onset': [0, 500]}",
        "a bad request fails alone: a clip must be a whole number of 10 ms frames",
        "{'pitch': [440, 220], 'loudness': [-20, -3], 'onset': [500, 0]}",
    ]


def test_the_several_models_script_answers_and_survives_a_bad_request(device):
    result = run_python(EXAMPLES / "several_models.py", "--device", "cpu" if device == "cpu" else "cuda:0")
    assert_service_answered(result.stdout, device)
    assert result.stderr == ""


def test_the_several_models_notebook_gives_the_same_answers(tmp_path):
    notebook = json.loads((EXAMPLES / "several_models.ipynb").read_text())
    cells = ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert_service_answered("".join(run_notebook(cells, tmp_path)), "cpu" if why_no_gpu() else "cuda")


@pytest.mark.parametrize("options", [[], ["--central"]], ids=["own policies", "central policy"])
def test_the_actor_learner_solves_its_task_after_an_actor_is_killed(device, options):
    result = run_python(
        EXAMPLES / "actor_learner.py", "--device", device, "--actors", 2, *options, timeout=100
    )
    assert ("the policy answered" in result.stdout) == bool(options)
    before, after = (
        [float(score) for score in re.findall(r"up for +([\d.]+) steps", part)]
        for part in result.stdout.split("killed actor 0")
    )
    assert before[0] < 40
    assert max(before) < 190 <= after[-1]
    assert "exit codes: [-9, 0]" in result.stdout


@contextlib.contextmanager
def checkpointing_job(folder, device, steps):
    """Its ranks, as torchrun would start them, each in a process group of its own. A GPU has just one."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
    places = [env | {"RANK": rank, "LOCAL_RANK": rank} for rank in "01"] if device == "cpu" else [{}]
    arguments = [EXAMPLES / "checkpoints.py", folder, "--steps", steps, "--every", 5, "--device", device]
    ranks = [
        subprocess.Popen(
            [sys.executable, "-u", *map(str, arguments)],
            env=fresh_environment(place | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}),
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        for place in places
    ]
    try:
        yield ranks
        assert [rank.wait(PATIENCE) for rank in ranks] == [0] * len(ranks)
    finally:
        for rank in ranks:
            if rank.poll() is None:
                os.killpg(rank.pid, signal.SIGKILL)
            rank.wait()
            rank.stdout.close()


@pytest.mark.timeout(300)
def test_a_sharded_job_that_is_signalled_saves_its_last_step_and_resumes_exactly(torch, device, tmp_path):
    if not hasattr(pytest.importorskip("torch.distributed.fsdp"), "fully_shard"):
        pytest.skip("needs FSDP2")
    with checkpointing_job(tmp_path / "stopped", device, 10**6) as ranks:
        next(line for line in ranks[0].stdout if "is durable" in line)
        for rank in ranks:
            for process in [top := psutil.Process(rank.pid), *top.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.terminate()
        output = ranks[0].stdout.read()
    last = int(re.search(r"stopped after step (\d+)", output)[1])
    assert f"step {last} is durable" in output

    end = last + 20  # An epoch has 16 steps, or 32 on one rank.
    with checkpointing_job(tmp_path / "stopped", device, end) as ranks:
        assert f"resumed after step {last}\n" in ranks[0].stdout.read()
    with checkpointing_job(tmp_path / "straight", device, end) as ranks:
        ranks[0].stdout.read()
    shards = [f"step-{end}-rank-{rank}.pt" for rank in range(len(ranks))]
    assert sorted(os.listdir(tmp_path / "stopped")) == ["latest", *shards]
    for shard in shards:
        resumed, straight = (
            torch.load(tmp_path / run / shard, weights_only=True) for run in ("stopped", "straight")
        )
        assert resumed["model"]["0.weight"].shape == (1024 // len(ranks), 256)
        exactly = {"rtol": 0, "atol": 0} if device == "cpu" else {}
        torch.testing.assert_close(resumed["model"], straight["model"], **exactly)
        torch.testing.assert_close(resumed["optimizer"]["state"], straight["optimizer"]["state"], **exactly)


def save_untrained_model(folder):
    """One that knows only the example's words, for a GPU machine that reaches no model hub."""
    import tokenizers
    import torch
    import transformers

    words = "<end> The best place for a picnic is the roof of old lighthouse."
    numbers = {word: number for number, word in enumerate(words.split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<end>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(
        folder
    )
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=len(numbers), n_layer=2, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


@pytest.mark.timeout(300)
def test_both_writers_follow_the_model_that_is_being_tuned_and_a_replacement_catches_up(device, tmp_path):
    pytest.importorskip("transformers")
    model = ["--model", save_untrained_model(tmp_path)] if device == "cuda" else []
    result = run_python(
        EXAMPLES / "tune_and_generate.py", "--device", device, *model, timeout=280, check=False
    )
    if "couldn't connect" in result.stderr:
        pytest.skip("needs the model hub")
    assert result.returncode == 0, result.stderr
    answers = re.findall(r"^pid (\d+), version (\d): (.*)$", result.stdout, re.M)
    pids, versions, texts = zip(*answers, strict=True)
    assert "".join(versions) == "1122334444"
    assert (len(set(pids[:8])), len(set(pids)), pids[0] in pids[8:]) == (2, 3, False)
    assert texts[::2] == texts[1::2]
    assert "lighthouse" not in texts[0]
    assert texts[-1] == "The best place for a picnic is the roof of the old lighthouse."
