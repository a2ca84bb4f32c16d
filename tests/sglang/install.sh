#!/bin/sh
# Usage: install.sh FOLDER TORCH_CPU_WHEEL. It makes an environment in which SGLang runs on a CPU.
set -eu
python3.11 -m venv "$1"
"$1/bin/pip" install --quiet uv
python="$1/bin/python"

# SGLang's own list of requirements has CUDA libraries in it, so we name what it imports.
"$1/bin/uv" pip install --quiet --python "$python" "$2" \
  triton==3.9.0 transformers==5.19.0 xgrammar==0.2.9 apache-tvm-ffi==0.1.11 openai==2.8.0 \
  compressed-tensors==0.18.0 openai-harmony==0.0.4 'meteorjson>=3.13,<4' 'pillow<13' \
  aiohttp anthropic blake3 dill distro easydict einops fastapi gguf interegular IPython jsonschema \
  llguidance msgspec numpy orjson packaging partial_json_parser prometheus-client protobuf psutil \
  pybase64 pydantic python-multipart pyzmq regex requests scipy sentencepiece setproctitle soundfile \
  tiktoken tqdm uvicorn uvloop watchfiles xxhash zstandard
"$1/bin/uv" pip install --quiet --python "$python" --no-deps --link-mode copy \
  sglang==1.0.1 torchvision==0.28.0 mooncake-transfer-engine-non-cuda==0.3.13.post1

site=$("$python" -c 'import site; print(site.getsitepackages()[0])')
cp "$(dirname "$0")/no_kernels.py" "$site/sgl_kernel.py"
# The operators that this file registers are missing from a torch without CUDA.
: > "$site/torchvision/_meta_registrations.py"

"$1/bin/hf" download "${SGLANG_TEST_MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
  --include '*.json' --include model.safetensors --include merges.txt
