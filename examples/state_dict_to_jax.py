"""Hand a real model's weights from PyTorch to JAX in one call, and see what that copied.

pip install huggingface_hub safetensors
python examples/state_dict_to_jax.py [MODEL_OR_FILE]
"""

import sys
import time
from pathlib import Path

import jax
import safetensors.torch
from huggingface_hub import hf_hub_download

import dlbridge as dl

model = sys.argv[1] if len(sys.argv) > 1 else "sentence-transformers/all-MiniLM-L6-v2"
path = model if Path(model).is_file() else hf_hub_download(model, "model.safetensors")

# As in a module, each weight gets memory of its own. Views into the file would not be aligned.
state_dict = {name: weight.clone() for name, weight in safetensors.torch.load_file(path).items()}

dl.explain(state_dict, "jax")  # starts JAX, which is not what we want to time
start = time.perf_counter()
with dl.audit() as log:
    parameters = dl.to(state_dict, "jax")
seconds = time.perf_counter() - start

shared = [name for name in state_dict if dl.shares_memory(state_dict[name], parameters[name])]
megabytes = sum(parameters[name].nbytes for name in shared) / 1e6
print(
    f"{len(shared)} of {len(state_dict)} tensors shared ({megabytes:.0f} MB) "
    f"in {seconds * 1e3:.1f} ms"
)
print(log)

largest = max(state_dict, key=lambda name: state_dict[name].numel())
print(f"norm of {largest} in PyTorch: {state_dict[largest].double().norm():.1f}")
print(f"norm of {largest} in JAX: {jax.numpy.linalg.norm(parameters[largest]):.1f}")
