"""Convert a Llama or GPT-2 model from Hugging Face's files to the 8-bit GGUF file that llama.cpp loads."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np

EIGHT_BIT = gguf.GGMLQuantizationType.Q8_0
GPT2_TRANSPOSED_WEIGHTS = (".c_attn.weight", ".c_proj.weight", ".c_fc.weight")
GPT2_ATTENTION_MASKS = (".attn.bias", ".attn.masked_bias")

Tensors = Iterator[tuple[str, np.ndarray]]


def convert(folder: Path, target: Path) -> None:
    """Write the model in `folder` to `target`. An interrupted conversion leaves `target` as it was."""
    config = read_json(folder / "config.json")
    architecture = config["model_type"]
    partial = target.with_suffix(".partial")
    writer = gguf.GGUFWriter(partial, architecture)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    tensors = read_safetensors(folder / "model.safetensors")
    if architecture == "llama":
        add_llama(writer, config, tensors)
    elif architecture == "gpt2":
        add_gpt2(writer, config, tensors)
    else:
        raise ValueError(f"Only Llama and GPT-2 models can be converted, and this model's type is {architecture}.")
    add_tokenizer(writer, folder, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    partial.replace(target)


def add_llama(writer: gguf.GGUFWriter, config: dict[str, Any], tensors: Tensors) -> None:
    """Add the settings and weights of a Llama model that uses SmolLM's tokenizer."""
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_pre("smollm")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in tensors:
        if name.endswith(".q_proj.weight"):
            weights = interleave_rotary_halves(weights, config["num_attention_heads"])
        elif name.endswith(".k_proj.weight"):
            weights = interleave_rotary_halves(weights, config["num_key_value_heads"])
        add_tensor(writer, names, name, weights)


def add_gpt2(writer: gguf.GGUFWriter, config: dict[str, Any], tensors: Tensors) -> None:
    """Add the settings and weights of a GPT-2 model."""
    writer.add_context_length(config["n_positions"])
    writer.add_block_count(config["n_layer"])
    writer.add_embedding_length(config["n_embd"])
    writer.add_feed_forward_length(4 * config["n_embd"])
    writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    writer.add_head_count(config["n_head"])
    writer.add_tokenizer_pre("gpt-2")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GPT2, config["n_layer"])
    for name, weights in tensors:
        if name.endswith(GPT2_ATTENTION_MASKS):
            continue  # llama.cpp builds its own masks.
        if name.endswith(GPT2_TRANSPOSED_WEIGHTS):
            # GPT-2 stores these with one row for each input, and llama.cpp expects one for each output.
            weights = np.ascontiguousarray(weights.T)
        add_tensor(writer, names, name, weights)


def add_tensor(writer: gguf.GGUFWriter, names: gguf.TensorNameMap, name: str, weights: np.ndarray) -> None:
    """Add a tensor under llama.cpp's name for it. Vectors and position embeddings keep their full precision."""
    gguf_name = names.get_name(name, try_suffixes=[".weight", ".bias"])
    if gguf_name is None:
        raise ValueError(f"llama.cpp has no name for the tensor {name}.")
    if weights.ndim == 1 or gguf_name == "position_embd.weight":
        writer.add_tensor(gguf_name, weights)
    else:
        writer.add_tensor(gguf_name, gguf.quantize(weights, EIGHT_BIT), raw_dtype=EIGHT_BIT)


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: dict[str, Any]) -> None:
    """Add the model's byte-pair vocabulary and its chat template."""
    tokenizer = read_json(folder / "tokenizer.json")
    vocabulary = tokenizer["model"]["vocab"]
    token_types = [gguf.TokenType.NORMAL] * len(vocabulary)
    for token in tokenizer["added_tokens"]:
        if token["special"]:
            token_types[token["id"]] = gguf.TokenType.CONTROL
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types(token_types)
    writer.add_token_merges([" ".join(pair) if isinstance(pair, list) else pair for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json(folder / "tokenizer_config.json")["chat_template"])


def read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def read_safetensors(path: Path) -> Tensors:
    """Yield the name of each tensor and its values as 32-bit floats.

    The file holds the length of a JSON index, the index itself, and then the data.
    """
    with path.open("rb") as file:
        index_length = int.from_bytes(file.read(8), "little")
        if index_length > path.stat().st_size:
            raise ValueError(f"{path.name} is not a safetensors file.")
        index = json.loads(file.read(index_length))
        index.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in index.items():
            start, end = entry["data_offsets"]
            file.seek(data_start + start)
            yield name, decode_floats(file.read(end - start), entry["dtype"]).reshape(entry["shape"])


def decode_floats(data: bytes, dtype: str) -> np.ndarray:
    if dtype == "F32":
        return np.frombuffer(data, "<f4")
    if dtype == "BF16":
        # A bfloat16 is the upper half of a float32.
        return np.left_shift(np.frombuffer(data, "<u2"), 16, dtype=np.uint32).view(np.float32)
    raise ValueError(f"Only F32 and BF16 weights can be converted, and this model has {dtype}.")


def interleave_rotary_halves(weights: np.ndarray, heads: int) -> np.ndarray:
    """Put the two rows of each rotary pair side by side. Hugging Face stores them half a head apart."""
    rows = np.arange(len(weights)).reshape(heads, 2, -1)
    return weights[rows.transpose(0, 2, 1).ravel()]
