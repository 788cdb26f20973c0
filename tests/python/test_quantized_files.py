"""load(dtype=) leaves quantized weights and their scales as they are."""

import pytest
import safetensors.torch
import tensord
import torch

# The members of one layer that must stay, as each library writes them.
LAYOUTS = {
    "fp8": "weight:float8_e4m3fn weight_scale_inv:float32 input_scale:float32",
    "fp8 on ROCm": "weight:float8_e4m3fnuz weight_scale:float32",
    "fp8 by Mistral": "weight:float8_e4m3fn qscale_weight:float32 qscale_act:float32",
    "GPTQ and AWQ": "qweight:int32 qzeros:int32 g_idx:int32 scales:float16",
    "Marlin": "B:int32 s:float16",
    "compressed-tensors": "weight_packed:int32 weight_shape:int64 weight_scale:float16",
    "NVFP4": "weight:uint8 weight_scale:float8_e4m3fn weight_scale_2:float32",
    "MXFP4": "gate_up_proj_blocks:uint8 gate_up_proj_scales:uint8",
    "MXFP4 in its own dtypes": "weight:float4_e2m1fn_x2 scale:float8_e8m0fnu",
    "bitsandbytes, 8 bits": "weight:int8 SCB:float32 weight_format:uint8",
    "bitsandbytes, 4 bits": "weight:uint8 weight.absmax:uint8 weight.quant_map:float32 "
    "weight.nested_absmax:float32 weight.nested_quant_map:float32",
    "bitsandbytes, packed in floats": "weight:float32 weight.absmax:float32 "
    "weight.quant_map:float32 weight.quant_state.bitsandbytes__nf4:uint8",
    "MLX": "weight:uint32 scales:float16 biases:float16",
    "HQQ": "W_q:uint8 scale:float16 zero:float16",
    "AQLM": "codes:int16 codebooks:float16 scales:float16",
    "quanto": "weight._data._data:uint8 weight._scale:float32 weight._shift:float32",
}
PLAIN = ["mlp.up.bias", "embed.weight", "norm.scale", "logit_scale", "block.scale_shift_table"]


@pytest.fixture(scope="module")
def store():
    """One will do, since each test replaces the bundle that it reads."""
    with tensord.temporary("256MiB") as store:
        yield store


def dtypes_after_load(store, path, dtypes):
    tensors = {key: torch.arange(8).byte().view(getattr(torch, d)) for key, d in dtypes.items()}
    safetensors.torch.save_file(tensors, path)
    store.load("m", path, dtype="bfloat16")
    return {key: str(tensor.dtype) for key, tensor in store.bundle("m").items()}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_the_rest_of_a_quantized_model_is_converted(store, tmp_path, layout):
    kept = dict(f"mlp.up.{member}".split(":") for member in LAYOUTS[layout].split())
    kept["attention.k_scale"] = "float32"
    got = dtypes_after_load(store, tmp_path / "m", kept | dict.fromkeys(PLAIN, "float32"))
    assert got == kept | dict.fromkeys(PLAIN, "bfloat16")


def test_counts_do_not_make_a_model_quantized(store, tmp_path):
    counts = {"bn.num_batches_tracked": "int64", "num_blocks": "int64", "mask": "bool"}
    floats = ["bn.scale", "scale", "fc.input_scale"]
    got = dtypes_after_load(store, tmp_path / "m", counts | dict.fromkeys(floats, "float32"))
    assert got == counts | dict.fromkeys(floats, "bfloat16")
