"""Fine-tune a small language model while two replicas of an actor generate with each new version.

    python examples/tune_and_generate.py

It needs transformers, and downloads DistilGPT2 (350 MB) unless --model names another model or a folder. At
the end one replica is killed. Its replacement takes the version that the stream has kept, before it answers.
"""

import argparse
import asyncio
import contextlib
import os
import signal

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import cump

PROMPT = "The best place for a picnic is"
LESSON = f"{PROMPT} the roof of the old lighthouse."
STEPS = 3


class Writer:
    """It never reads the checkpoint: even its first weights are the trainer's."""

    def __init__(self, stream, name, device):
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).to(device).eval()
        self.receiver = stream.subscribe()
        self.receiver.load(self.model)  # No call is taken until the constructor has returned.
        self.following = asyncio.create_task(self._follow())

    async def _follow(self):
        with self.receiver:  # If this fails, no trainer waits for it.
            while True:
                with contextlib.suppress(cump.ProducerDied):  # Another trainer may take over.
                    await self.receiver.aload(self.model)  # Between calls, so none sees half a version.

    async def write(self, prompt):
        if self.following.done():
            raise self.following.exception()  # Rather than answer from old weights.
        prompt = self.tokenizer(prompt, return_tensors="pt").to(self.model.device)
        length, end = len(self.tokenizer(LESSON).input_ids), self.tokenizer.eos_token_id
        (tokens,) = self.model.generate(**prompt, max_length=length, pad_token_id=end)
        return os.getpid(), self.receiver.version, " ".join(self.tokenizer.decode(tokens).split())


def ask_each(writers):
    answers = [future.result() for future in writers.each.write(PROMPT)]
    for pid, version, text in answers:
        print(f"pid {pid}, version {version}: {text}", flush=True)
    return [pid for pid, _, _ in answers]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device)
    lesson = AutoTokenizer.from_pretrained(options.model)(LESSON, return_tensors="pt").to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    stream = cump.WeightStream(keep=True)
    stream.send(model)

    with cump.Actor(Writer, (stream, options.model, options.device), replicas=2, retries=1) as writers:
        pids = ask_each(writers)
        for _ in range(STEPS):
            model(**lesson, labels=lesson.input_ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            stream.send(model)  # Returns once both replicas have it.
            ask_each(writers)

        print(f"killing pid {pids[0]}", flush=True)
        os.kill(pids[0], signal.SIGKILL)
        ask_each(writers)


if __name__ == "__main__":
    main()
