"""Fine-tune a small language model while a second process generates with each new version.

    python examples/tune_and_generate.py

It needs transformers, and downloads DistilGPT2 (350 MB) unless --model names another model or a folder. Each
version goes into the writer's own parameters through two buckets, so neither side keeps a second copy.
"""

import argparse

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import cump

PROMPT = "The best place for a picnic is"
LESSON = f"{PROMPT} the roof of the old lighthouse."
VERSIONS = 3


def write(receiver, name, device):
    """The writer never reads the checkpoint: even its first weights are the trainer's."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(name)).to(device).eval()
    prompt = tokenizer(PROMPT, return_tensors="pt").to(device)
    length = len(tokenizer(LESSON).input_ids)
    for version in range(VERSIONS + 1):
        receiver.load(model)
        (tokens,) = model.generate(**prompt, max_length=length, pad_token_id=tokenizer.eos_token_id)
        print(f"version {version}: {' '.join(tokenizer.decode(tokens).split())}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args()

    stream = cump.WeightStream(bucket_bytes=32 * 2**20)
    writer = cump.Process(target=write, args=(stream.subscribe(), options.model, options.device), daemon=True)
    writer.start()

    model = AutoModelForCausalLM.from_pretrained(options.model).to(options.device)
    lesson = AutoTokenizer.from_pretrained(options.model)(LESSON, return_tensors="pt").to(options.device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4, fused=True)
    stream.send(model)
    for _ in range(VERSIONS):
        model(**lesson, labels=lesson.input_ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        stream.send(model)  # Returns once the writer has it, and the next step runs while it generates.
    writer.join()
    raise SystemExit(writer.exitcode)


if __name__ == "__main__":
    main()
