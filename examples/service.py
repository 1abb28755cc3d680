"""A web service in front of two Hugging Face models. It needs fastapi, uvicorn and transformers.

    python examples/service.py
    curl 'localhost:8000/embed?text=a+red+kite'
    curl -N 'localhost:8000/write?prompt=Once+upon+a+time&length=200'
    curl localhost:8000/status

Requests to /embed that arrive together run as one batch. The writer stops when its client leaves. Kill one of
the pids that /status shows, and another replica takes its place. The web server itself never imports torch.
"""

import argparse
import contextlib
import os
from typing import Annotated

import uvicorn
from fastapi import Depends, FastAPI, Query
from fastapi.responses import StreamingResponse

import cump

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
WRITER = "distilbert/distilgpt2"


class Model:
    def __init__(self, name, architecture):
        import torch
        import transformers

        torch.set_grad_enabled(False)
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        self.model = getattr(transformers, architecture).from_pretrained(name).to(self.device)
        self.served = 0

    def status(self):
        return {"pid": os.getpid(), "served": self.served}


class Embedder(Model):
    @cump.batched(max_size=32, max_wait=0.01)
    def embed(self, texts):
        inputs = self.tokenizer(texts, padding=True, truncation=True, return_tensors="pt").to(self.device)
        sums = (self.model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1)
        self.served += len(texts)
        return (sums / sums.norm(dim=1, keepdim=True)).tolist()


class Writer(Model):
    def write(self, prompt, length):
        tokens = self.tokenizer(prompt, return_tensors="pt").input_ids[:, -100:].to(self.device)
        cache, written, shown = None, [], 0
        for _ in range(length):
            output = self.model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            written.append(tokens.item())
            self.served += 1
            text = self.tokenizer.decode(written, clean_up_tokenization_spaces=False)
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # A character can take several tokens.
            yield text[shown:]
            shown = len(text)


@contextlib.asynccontextmanager
async def lifespan(app):
    with (
        cump.Actor(Embedder, (EMBEDDER, "AutoModel"), threads=1, retries=1) as app.state.embedder,
        cump.Actor(Writer, (WRITER, "AutoModelForCausalLM"), threads=1, concurrency=8) as app.state.writer,
    ):
        app.state.embedder.ready()
        app.state.writer.ready()
        yield


app = FastAPI(lifespan=lifespan)


@app.get("/embed")
async def embed(text: str):
    return await app.state.embedder.remote.embed(text)


async def tokens(prompt: Annotated[str, Query(min_length=1)], length: Annotated[int, Query(le=900)] = 40):
    with app.state.writer.remote.write(prompt, length) as stream:  # It closes however the request ends.
        yield stream


@app.get("/write")
async def write(stream: Annotated[object, Depends(tokens)]):
    return StreamingResponse(stream, media_type="text/plain")


@app.get("/status")
async def status():
    actors = {"Embedder": app.state.embedder, "Writer": app.state.writer}
    return {pool["name"]: pool | await actors[pool["name"]].remote.status() for pool in cump.stats()["pools"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port)
