#!/usr/bin/env python3
"""Time MiniLM in float32 under torch, the patch, ONNX Runtime and OpenVINO. Needs the `runtimes` extra."""

import argparse
import contextlib
import json
import os
import time
from pathlib import Path

import torch

import fasteinsum
from fasteinsum._cli.workbench import best_seconds, relative_error
from models import MINILM, load, token_ids

EXPORTED = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"  # the same weights
INPUTS = {"8 texts of 64 tokens": (8, 64), "One query of 16 tokens": (1, 16)}
PATCHED = "torch, patched"


def runtimes():
    """Each is a function from the model's inputs to its last hidden state."""
    os.environ.update(CI="true", ORT_DISABLE_TELEMETRY="1")  # so that neither reports its use to its maker
    import huggingface_hub
    import onnxruntime
    import openvino

    model, file = load("AutoModel", MINILM), huggingface_hub.hf_hub_download(*EXPORTED)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(file, "CPU", settings)

    @torch.inference_mode()
    def by_torch(inputs):
        return model(**inputs)[0]

    return {
        "torch": by_torch,
        PATCHED: by_torch,
        "ONNX Runtime": lambda inputs: session.run(None, {name: x.numpy() for name, x in inputs.items()})[0],
        "OpenVINO": lambda inputs: compiled({name: x.numpy() for name, x in inputs.items()})[0],
    }


def measure(calls, shape):
    tokens = token_ids(*shape)
    inputs = {
        "input_ids": tokens,
        "attention_mask": torch.ones_like(tokens),
        "token_type_ids": torch.zeros_like(tokens),
    }
    expected, times = calls["torch"](inputs), {name: [] for name in calls}
    for _ in range(5):
        for name, call in calls.items():
            time.sleep(0.2)  # the other pools' workers stop spinning
            with fasteinsum.patch(matmul=True) if name == PATCHED else contextlib.nullcontext():
                assert relative_error(torch.as_tensor(call(inputs)), expected) < 1e-3, name
                times[name].append(best_seconds(lambda call=call: call(inputs), budget=0.3))
    return {name: min(found) for name, found in times.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write the seconds here")
    args, calls = parser.parse_args(), runtimes()
    found = {name: measure(calls, shape) for name, shape in INPUTS.items()}
    print(json.dumps(found, indent=2))
    if args.json:
        args.json.write_text(json.dumps(found))
