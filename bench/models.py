"""Models from Hugging Face as programs for programs.py. Stable Diffusion 1.5 has random weights."""

import torch


def load(kind, name, dtype=torch.float32):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return getattr(transformers, kind).from_pretrained(name, dtype=dtype).eval()


def token_ids(*shape):
    return torch.randint(1000, 5000, shape)


def encoding(model, *inputs):
    return torch.no_grad()(lambda: model(*inputs)[0])


def decoding(model, batch, steps, key="input_ids", **fixed):
    """One token at a time. The tokens are given, so that a last bit cannot change what follows."""
    given = token_ids(steps, batch, 1)

    def step():
        cache = None
        for token in given:
            output = model(**{key: token}, past_key_values=cache, use_cache=True, **fixed)
            cache = output.past_key_values
        return output.logits

    return torch.no_grad()(step)


def fine_tuning(model, **inputs):
    """The gradient of the first layer's weights, which has passed through all the others."""
    first = next(module.weight for module in model.modules() if isinstance(module, torch.nn.Linear))

    def step():
        model.zero_grad()
        model(**inputs).loss.backward()
        return first.grad

    return step


MINILM, GPT2 = "sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2"


def program_pretrained_float32_embeddings():
    return encoding(load("AutoModel", MINILM), token_ids(8, 64))


def program_pretrained_float32_one_query():
    return encoding(load("AutoModel", MINILM), token_ids(1, 16))


def program_pretrained_float32_bert():
    return encoding(load("AutoModel", "google-bert/bert-base-uncased"), token_ids(1, 96))


def program_pretrained_float32_gpt2_decoding():
    return decoding(load("AutoModelForCausalLM", GPT2), 1, 4)


def program_pretrained_float32_gpt2_batch():
    return decoding(load("AutoModelForCausalLM", GPT2), 8, 3)


def program_pretrained_float32_t5_training():
    return fine_tuning(
        load("AutoModelForSeq2SeqLM", "google-t5/t5-small"),
        input_ids=token_ids(2, 32),
        labels=token_ids(2, 16),
    )


def program_pretrained_half_embeddings():
    return encoding(load("AutoModel", MINILM, torch.float16), token_ids(4, 48))


def program_pretrained_half_gpt2_decoding():
    return decoding(load("AutoModelForCausalLM", GPT2, torch.float16), 1, 3)


def program_pretrained_half_bfloat16_embeddings():
    return encoding(load("AutoModel", MINILM, torch.bfloat16), token_ids(4, 48))


def with_random_weights(make, dtype):
    with torch.device("meta"):
        model = make()
    model = torch.nn.Module.to(model, dtype).to_empty(device="cpu").eval().requires_grad_(False)
    pool = torch.randn(max(x.numel() for x in model.parameters()))
    for name, x in model.named_parameters():
        if x.dim() > 1:
            x.copy_(pool[: x.numel()].view(x.shape) * x[0].numel() ** -0.5)
        else:
            x.fill_(name.endswith("weight"))
    return model


def denoising(side, dtype=torch.float32):
    from diffusers import UNet2DConditionModel

    model = with_random_weights(lambda: UNet2DConditionModel(cross_attention_dim=768), dtype)
    latents, prompt = torch.randn(1, 4, side, side).to(dtype), torch.randn(1, 77, 768).to(dtype)
    return lambda: model(latents, 500, prompt).sample


def program_diffusion_unet():
    return denoising(32)


def program_diffusion_unet_bfloat16():
    return denoising(32, torch.bfloat16)


def program_diffusion_decoder():
    from diffusers import AutoencoderKL

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model = with_random_weights(
        lambda: AutoencoderKL(**blocks, block_out_channels=[128, 256, 512, 512], layers_per_block=2),
        torch.float32,
    )
    latents = torch.randn(1, 4, 16, 16)
    return lambda: model.decode(latents).sample


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def program_language_prompt_bfloat16():
    return encoding(load("AutoModel", SMOL, torch.bfloat16), token_ids(1, 1024))


def program_language_decoding_bfloat16():
    model, prompt, given = (
        load("AutoModelForCausalLM", SMOL, torch.bfloat16).requires_grad_(False),
        token_ids(1, 1024),
        token_ids(4, 1, 1),
    )
    cache = model(prompt, use_cache=True, logits_to_keep=1).past_key_values

    def step():
        logits = [model(token, past_key_values=cache).logits for token in given][-1]
        cache.crop(-len(given))
        return logits

    return step


def program_language_speech():
    return encoding(load("AutoModel", "openai/whisper-tiny").encoder, torch.randn(1, 80, 3000))


def program_language_training():
    model, text, seed = load("AutoModel", MINILM), token_ids(2, 512), torch.randn(2, 512, 384)
    weights = [x for x in model.encoder.parameters() if x.dim() == 2]
    return lambda: torch.autograd.grad(model(text)[0], weights, seed)[0]
