"""Modules of transformers and timm, resident and streamed. They are small, and have random weights."""

import pytest

import cump
from tests.support.processes import PATIENCE

torch = pytest.importorskip("torch")

from tests.weights.common import assert_values, sending  # noqa: E402


def language_model(kind, **options):
    def make():
        transformers = pytest.importorskip("transformers")
        config = transformers.AutoConfig.for_model(
            kind, vocab_size=99, bos_token_id=1, eos_token_id=2, **options
        )
        return transformers.AutoModelForCausalLM.from_config(config)

    def run(model, device):
        tokens = torch.arange(3, 9, device=device)[None]
        return model(tokens).logits, model.generate(tokens, max_new_tokens=3, pad_token_id=0)

    return make, run


def vision_model(name, **options):
    def run(model, device):
        return model(torch.linspace(0, 1, 3 * 64 * 64, device=device).view(1, 3, 64, 64))

    return lambda: pytest.importorskip("timm").create_model(name, **options), run


SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "gpt2": language_model("gpt2", **SIZES),
    "llama": language_model("llama", intermediate_size=48, tie_word_embeddings=True, **SIZES),
    "xglm": language_model("xglm", d_model=32, num_layers=1, attention_heads=2, ffn_dim=48),
    "resnet": vision_model("test_resnet"),
    "swin": vision_model("swin_tiny_patch4_window7_224", img_size=64, embed_dim=24, depths=(2, 1, 1, 1)),
}
each_model = pytest.mark.parametrize(("make", "run"), MODELS.values(), ids=MODELS)


def seeded(make, seed):
    torch.manual_seed(seed)
    return make().eval()


@each_model
@torch.no_grad()
def test_a_resident_module_answers_as_a_plain_one(device, make, run):
    plain = seeded(make, 1).to(device)
    expected = run(plain, device)

    def load():
        run(model := seeded(make, 1), "cpu")  # A model that has run may keep hooks and caches.
        return model

    try:
        cump.resident("model", load, device=device)
        model = cump.resident("model", pytest.fail, device=device)
    finally:
        cump.evict("model")
    assert len(list(model.parameters())) == len(list(plain.parameters()))
    assert_values(dict(model.named_buffers()), dict(plain.named_buffers()))
    torch.testing.assert_close(run(model, device), expected)


@each_model
@torch.no_grad()
def test_a_module_answers_as_the_one_that_was_streamed_into_it(device, make, run):
    stream, sent, own = cump.WeightStream(1 << 16), seeded(make, 1).to(device), seeded(make, 2).to(device)
    with stream.subscribe() as receiver, sending(stream, sent):
        receiver.load(own, PATIENCE)
    torch.testing.assert_close(run(own, device), run(sent, device))
