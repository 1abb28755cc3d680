"""A training loop that hands its checkpoints to a helper process, and goes on without waiting for the disk.

    python examples/checkpoints.py FOLDER

`put` takes a snapshot, so the next step may change the weights at once. On a GPU it only queues the copy,
into page-locked memory that `reserve` keeps from one checkpoint to the next. The helper opens no CUDA
context.

Run it again with more `--steps`, and it resumes from the last checkpoint.
"""

import argparse
import time
from pathlib import Path

import torch
from torch import nn

import cump

WIDTH = 256


def save_each(checkpoints, folder):
    """The rename comes last, so a crash leaves the earlier checkpoint whole."""
    for state in checkpoints:
        torch.save(state, folder / "unfinished.pt")
        (folder / "unfinished.pt").replace(folder / "checkpoint.pt")
        del state  # Its memory serves the next one.


def train_one_step(model, optimizer, step, device):
    """The model learns to reverse a vector. Each step's batch depends only on its number."""
    inputs = torch.randn(64, WIDTH, generator=torch.Generator().manual_seed(step)).to(device)
    loss = nn.functional.mse_loss(model(inputs), inputs.flip(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


def resume(model, optimizer, path):
    if not path.exists():
        return 0
    state = torch.load(path, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    print(f"resumed after step {state['step']}")
    return state["step"]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--every", type=int, default=100, help="steps between checkpoints")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)).to(args.device)
    optimizer = torch.optim.AdamW(model.parameters())
    done = resume(model, optimizer, args.folder / "checkpoint.pt")

    # AdamW has two moments for each weight. One checkpoint may be with the helper while another waits, and if
    # the disk is slower still, the newer takes the waiting one's place.
    size = 3 * sum(parameter.nbytes for parameter in model.parameters())
    checkpoints = cump.Queue(maxsize=1, overflow="drop_oldest", device="cpu", reserve=2 * size)
    helper = cump.Process(target=save_each, args=(checkpoints, args.folder))
    helper.start()
    try:
        for step in range(done + 1, args.steps + 1):
            loss = train_one_step(model, optimizer, step, args.device)
            if step % args.every == 0 or step == args.steps:
                if not helper.is_alive():
                    break
                began = time.perf_counter()
                checkpoints.put(
                    {"step": step, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
                )
                pause = time.perf_counter() - began
                print(f"step {step}: loss {loss.item():.4f}, and the checkpoint took {pause * 1e3:.1f} ms")
    finally:
        checkpoints.shutdown()
        helper.join()
    if helper.exitcode:
        raise SystemExit("the helper could not save a checkpoint")


if __name__ == "__main__":
    main()
