"""Safetensors to GGUF, for the SmolLM family. Other models' makers publish GGUF files."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from reyn.errors import UsageError

Kind = gguf.GGMLQuantizationType


class Conversion:
    def __init__(self, config: Path, tokenizer: Path, tokenizer_config: Path) -> None:
        self._config, self._tokenizer, self._tokenizer_config = (
            json.loads(path.read_bytes()) for path in (config, tokenizer, tokenizer_config)
        )
        splitters = (self._tokenizer.get("pre_tokenizer") or {}).get("pretokenizers", ())
        if (
            self._config.get("model_type") != "llama"
            or self._config.get("rope_scaling")
            or [splitter["type"] for splitter in splitters] != ["Digits", "ByteLevel"]
            or not isinstance(self._tokenizer_config.get("chat_template"), str)
        ):
            raise UsageError(
                "reyn converts only chat models built like SmolLM2. "
                "Name a GGUF file instead: local/OWNER/REPOSITORY/FILE.gguf."
            )

    def write(self, tensors: Path, path: Path) -> None:
        writer = gguf.GGUFWriter(path, "llama")
        self._add_shape(writer)
        self._add_tokenizer(writer)
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, self._config["num_hidden_layers"])
        for original, tensor in _read(tensors):
            name = names.get_name(original, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise UsageError(f"reyn cannot convert the tensor {original}. Name a GGUF file instead.")
            if ".attn_q." in name:
                tensor = _interleave(tensor, self._config["num_attention_heads"])
            elif ".attn_k." in name:
                tensor = _interleave(tensor, self._config["num_key_value_heads"])
            kind = Kind.F32 if tensor.ndim == 1 else Kind.Q4_0 if name.startswith("blk.") else Kind.Q8_0
            writer.add_tensor(name, gguf.quants.quantize(tensor, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def _add_shape(self, writer: Any) -> None:
        config = self._config
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_block_count(config["num_hidden_layers"])
        writer.add_head_count(config["num_attention_heads"])
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])
        writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])

    def _add_tokenizer(self, writer: Any) -> None:
        model, added = self._tokenizer["model"], self._tokenizer["added_tokens"]
        ids = model["vocab"] | {token["content"]: token["id"] for token in added}
        special = {token["content"] for token in added if token["special"]}
        tokens = sorted(ids, key=ids.get)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokens)
        writer.add_token_types(
            [gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens]
        )
        writer.add_token_merges(
            [pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]]
        )
        writer.add_bos_token_id(self._config["bos_token_id"])
        writer.add_eos_token_id(self._config["eos_token_id"])
        writer.add_add_bos_token(False)
        writer.add_chat_template(self._tokenizer_config["chat_template"])


def _read(path: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """The safetensors package cannot give numpy a bfloat16 tensor, which is the top half of a float32."""
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        data_start = file.tell()
        for name, entry in header.items():
            if entry["dtype"] != "BF16":
                raise UsageError(
                    f"reyn converts only bfloat16, not {entry['dtype']}. Name a GGUF file instead."
                )
            start, end = entry["data_offsets"]
            file.seek(data_start + start)
            halves = np.frombuffer(file.read(end - start), "<u2")
            yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def _interleave(tensor: NDArray[np.float32], heads: int) -> NDArray[np.float32]:
    """llama.cpp rotates neighbouring rows of a head, where transformers pairs its two halves."""
    return tensor.reshape(heads, 2, -1, *tensor.shape[1:]).swapaxes(1, 2).reshape(tensor.shape)
