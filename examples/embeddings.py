"""Embeds sentences with a pretrained model, without and with the patch. Needs `pip install transformers`.

The first run downloads all-MiniLM-L6-v2, about 90 MB, from Hugging Face.
"""

import timeit

import torch
from transformers import AutoModel, AutoTokenizer

import fasteinsum

NAME = "sentence-transformers/all-MiniLM-L6-v2"
model = AutoModel.from_pretrained(NAME).eval()
sentences = [
    f"Most of the time of a model with {count} layers goes to its matrix products." for count in range(2, 34)
]
tokens = AutoTokenizer.from_pretrained(NAME)(sentences, padding=True, return_tensors="pt")


@torch.inference_mode()
def embed() -> torch.Tensor:
    return model(**tokens).last_hidden_state.mean(1)


expected, before = embed(), min(timeit.repeat(embed, number=1, repeat=10))

fasteinsum.patch(matmul=True)  # the one line

result, after = embed(), min(timeit.repeat(embed, number=1, repeat=10))
print(f"{before * 1e3:.0f} ms unpatched, {after * 1e3:.0f} ms with it: a gain of {before / after:.2f}")
print(f"The embeddings differ by at most {(result - expected).abs().max():.0e}")
