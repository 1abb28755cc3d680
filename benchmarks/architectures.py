"""State dicts with the names and shapes of real models, built without their code or weights."""

import torch


def resnet50_shapes():
    """torchvision's ResNet-50: 320 entries, 25,557,032 parameters."""
    shapes = {}

    def conv_and_norm(conv, norm, outputs, inputs, size):
        shapes[f"{conv}.weight"] = (outputs, inputs, size, size)
        for name in ("weight", "bias", "running_mean", "running_var"):
            shapes[f"{norm}.{name}"] = (outputs,)
        shapes[f"{norm}.num_batches_tracked"] = ()

    conv_and_norm("conv1", "bn1", 64, 3, 7)
    inputs = 64
    for layer, (width, blocks) in enumerate([(64, 3), (128, 4), (256, 6), (512, 3)], 1):
        for block in range(blocks):
            at = f"layer{layer}.{block}"
            conv_and_norm(f"{at}.conv1", f"{at}.bn1", width, inputs, 1)
            conv_and_norm(f"{at}.conv2", f"{at}.bn2", width, width, 3)
            conv_and_norm(f"{at}.conv3", f"{at}.bn3", 4 * width, width, 1)
            if block == 0:
                conv_and_norm(f"{at}.downsample.0", f"{at}.downsample.1", 4 * width, inputs, 1)
            inputs = 4 * width
    return shapes | {"fc.weight": (1000, inputs), "fc.bias": (1000,)}


def gpt2_shapes():
    """The smallest GPT-2, without its tied output head: 148 entries, 124,439,808 parameters."""
    width = 768
    block = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    layers = {f"h.{index}.{name}": shape for index in range(12) for name, shape in block.items()}
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    for name, shape in (layers | {"ln_f": (width,)}).items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return shapes


def llama_shapes(shrink=1):
    """Llama 2 7B: 291 entries, 6,738,415,616 parameters. `shrink` divides each dimension."""
    width, inner, words = 4096 // shrink, 11008 // shrink, 32000 // shrink
    block = {f"self_attn.{name}_proj": (width, width) for name in "qkvo"}
    block |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width), "mlp.down_proj": (width, inner)}
    block |= {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
    layers = {f"layers.{index}.{name}": shape for index in range(32) for name, shape in block.items()}
    shapes = {"embed_tokens": (words, width), **layers, "norm": (width,), "lm_head": (words, width)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def expert_shapes(layers=48, shape=(512, 768)):
    """The small matrices of a mixture of 128 experts: 384 to a layer."""
    return {
        f"layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": shape
        for layer in range(layers)
        for expert in range(128)
        for name in ("gate", "up", "down")
    }


def small_tensor_shapes(count):
    return {f"layer{index}": (1024,) for index in range(count)}


def state_dict(shapes, device):
    """Uninitialised weights. The scalars are batch norm's counters."""
    return {
        name: torch.empty(shape, dtype=torch.float32 if shape else torch.int64, device=device)
        for name, shape in shapes.items()
    }
