"""A small audio service: several independent models side by side, each in its own worker.

    python examples/several_models.py

Each worker loads one model, once. A batch of clips goes to all of them as one tensor, on the GPU if there is
one. The models are signal processing with no weights to download, so their answers can be checked.

Processes take turns on a GPU. What runs side by side is their Python and CPU work, and a model that crashes
takes no other with it.
"""

import argparse
import math

import torch
from torch import nn

import cump

RATE = 16_000


class Pitch(nn.Module):
    """The strongest frequency, in hertz."""

    def forward(self, clips):
        return torch.fft.rfft(clips).abs().argmax(-1) * RATE / clips.shape[-1]


class Loudness(nn.Module):
    """The mean power, in decibels below full scale."""

    def forward(self, clips):
        return 10 * clips.square().mean(-1).log10()


class Onset(nn.Module):
    """When the sound begins, in milliseconds."""

    def forward(self, clips):
        frames = clips.unflatten(-1, (-1, RATE // 100)).abs().amax(-1)
        return 10 * (frames > 0.05).int().argmax(-1)


MODELS = {"pitch": Pitch, "loudness": Loudness, "onset": Onset}
model = None


def load_model():
    """Runs once in each worker. The global that it sets is there for every later task."""
    global model
    worker = cump.worker_info()
    name = list(MODELS)[worker.index]
    model = MODELS[name]().to(worker.device).eval()
    print(f"worker {worker.index} serves {name} on {worker.device}", flush=True)


def infer(clips):
    if clips.shape[-1] % (RATE // 100):
        raise ValueError("a clip must be a whole number of 10 ms frames")
    with torch.no_grad():
        return model(clips)


def tone(hertz, amplitude, onset, device):
    """One second of audio: silence until `onset` seconds, then a sine wave."""
    time = torch.arange(RATE, device=device) / RATE
    return amplitude * torch.sin(2 * math.pi * hertz * time) * (time >= onset)


def analyse(pool, clips):
    futures = {name: pool.submit_to(index, infer, clips) for index, name in enumerate(MODELS)}
    return {name: [round(value) for value in future.result().tolist()] for name, future in futures.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--device", default="cuda:0" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device

    clips = torch.stack([tone(220, 1.0, 0.0, device), tone(440, 0.2, 0.5, device)])
    with cump.Pool(len(MODELS), load_model, devices=[device], preload=["torch"]) as pool:
        pool.ready()
        print(analyse(pool, clips))
        try:
            analyse(pool, clips[:, :-1])
        except ValueError as error:
            print(f"a bad request fails alone: {error}")
        print(analyse(pool, clips.flip(0)))


if __name__ == "__main__":
    main()
