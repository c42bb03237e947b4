"""The model and the data. Nothing here is for HybridFLow but the records that keep bfloat16."""

import json
from pathlib import Path
from typing import Any

from flwr.app import ArrayRecord, UserConfig
from peft import LoraConfig, PeftModel, get_peft_model
from peft import get_peft_model_state_dict as adapter_state
from peft import set_peft_model_state_dict as load_adapter_state
from transformers import AutoModelForCausalLM, AutoTokenizer

from flcommon.records import from_torch, to_torch


def load_model(config: UserConfig) -> Any:
    """The pretrained model in its own type, with new adapters if `lora-rank` is over 0."""
    model = AutoModelForCausalLM.from_pretrained(str(config["model"]), dtype="auto")
    if not (rank := int(config["lora-rank"])):
        return model
    lora = LoraConfig(
        task_type="CAUSAL_LM", r=rank, lora_alpha=2 * rank, target_modules="all-linear"
    )
    return get_peft_model(model, lora)


def get_arrays(model: Any) -> ArrayRecord:
    """What travels: the adapters, or else the whole model."""
    return from_torch(adapter_state(model) if isinstance(model, PeftModel) else model.state_dict())


def set_arrays(model: Any, arrays: ArrayRecord) -> None:
    if isinstance(model, PeftModel):
        load_adapter_state(model, to_torch(arrays))
    else:
        model.load_state_dict(to_torch(arrays))


def save(model: Any, config: UserConfig) -> None:
    """Write the model, with its adapters merged in, and its tokenizer."""
    folder = str(config["save-to"])
    (model.merge_and_unload() if isinstance(model, PeftModel) else model).save_pretrained(folder)
    AutoTokenizer.from_pretrained(str(config["model"])).save_pretrained(folder)


def load_sequences(config: UserConfig, part: int, parts: int) -> list[dict[str, list[int]]]:
    """One site's share of a JSON Lines file, packed into sequences. A line's values are a text."""
    tokenizer = AutoTokenizer.from_pretrained(str(config["model"]))
    with Path(str(config["data"])).open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file if line.strip()][part::parts]
    texts = ["\n".join(map(str, row.values())) + tokenizer.eos_token for row in rows]
    tokens = [token for text in tokenizer(texts)["input_ids"] for token in text]
    length = int(config["sequence-length"])
    sequences = (tokens[end - length : end] for end in range(length, len(tokens) + 1, length))
    return [{"input_ids": sequence, "labels": sequence} for sequence in sequences]
