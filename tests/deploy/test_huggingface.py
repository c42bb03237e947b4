"""`SyncCallback` and examples/huggingface-app, with a tiny GPT-2 whose embeddings are tied."""

import importlib
import json
import tomllib

import pytest
import torch
from flwr.app import Context, RecordDict
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from flclient.call import Call, current_call
from flclient.huggingface import SyncCallback
from netsim.fixed_grid import FixedGrid, FixedSite
from tests.support import flower

EXAMPLE = flower.EXAMPLE.with_name("huggingface-app")
WORDS = [*"abcdefghijklmno", "<end>"]
SITES, ROUNDS, STEPS = 2, 3, 24


@pytest.fixture(autouse=True)
def one_thread():
    torch.set_num_threads(1)


def tiny_gpt2():
    torch.manual_seed(0)
    sizes = {"n_positions": 8, "n_embd": 32, "n_layer": 1, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=16, bos_token_id=15, eos_token_id=15, **sizes))


@pytest.fixture
def config(tmp_path, monkeypatch):
    """The example's run config, for a model in a folder and texts that recite the alphabet."""
    monkeypatch.syspath_prepend(EXAMPLE)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<end>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    for part in tokenizer, tiny_gpt2():
        part.save_pretrained(tmp_path / "model")
    lines = (json.dumps({"text": " ".join(WORDS[n % 7 : -1])}) for n in range(60))
    (tmp_path / "train.jsonl").write_text("\n".join(lines))
    defaults = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    return defaults["config"] | {
        "model": str(tmp_path / "model"),
        "data": str(tmp_path / "train.jsonl"),
        "save-to": str(tmp_path / "result"),
        "sequence-length": 8,
        "learning-rate": 0.003,
        "steps": STEPS,
        "num-server-rounds": ROUNDS,
    }


def run_example(config):
    client, server = (
        importlib.import_module(f"language_app.{side}_app").app for side in ("client", "server")
    )
    nodes = ({"partition-id": part, "num-partitions": SITES} for part in range(SITES))
    contexts = (Context(0, 0, node, RecordDict(), config) for node in nodes)
    grid = FixedGrid([FixedSite(client, 100.0, context=context) for context in contexts])
    server(grid, Context(0, 0, {}, RecordDict(), config))


def loss_of(folder):
    tokens = AutoTokenizer.from_pretrained(folder)(" ".join(WORDS[4:12]), return_tensors="pt")
    model = AutoModelForCausalLM.from_pretrained(folder)
    return model(tokens["input_ids"], labels=tokens["input_ids"]).loss.item()


class Watcher(TrainerCallback):
    """Notes each call of `train`: its seed, and the steps before which its weights were moved."""

    def __init__(self, calls):
        self._calls, self._moved = calls, []

    def on_train_begin(self, args, state, control, model, **_):
        self._calls.append((args.data_seed, self._moved))
        self.on_optimizer_step(args, state, control, model)

    def on_optimizer_step(self, args, state, control, model, **_):
        self._weights = torch.nn.utils.parameters_to_vector(model.parameters())

    def on_step_begin(self, args, state, control, model, **_):
        if not self._weights.equal(torch.nn.utils.parameters_to_vector(model.parameters())):
            self._moved.append(state.global_step)


@pytest.mark.parametrize("rank", [0, 8], ids=["whole", "lora"])
def test_the_example_exchanges_inside_one_call_a_round(config, rank, monkeypatch):
    calls, train = [], Trainer.train

    def watched(trainer):
        trainer.add_callback(Watcher(calls))
        return train(trainer)

    monkeypatch.setattr(Trainer, "train", watched)
    run_example(config | {"lora-rank": rank})
    assert len(calls) == len({seed for seed, _ in calls}) == SITES * ROUNDS
    assert all(moved for _, moved in calls[SITES:])
    assert loss_of(config["save-to"]) < 0.9 * loss_of(config["model"])
    saved = AutoModelForCausalLM.from_pretrained(config["save-to"])
    assert saved.lm_head.weight is saved.transformer.wte.weight


def test_the_example_keeps_bfloat16(config):
    first = tiny_gpt2().bfloat16()
    first.save_pretrained(config["model"])
    run_example(config | {"steps": 2, "num-server-rounds": 2})
    saved = AutoModelForCausalLM.from_pretrained(config["save-to"], dtype="auto")
    assert saved.dtype == torch.bfloat16 and not saved.lm_head.weight.equal(first.lm_head.weight)


def small_trainer(folder, *callbacks):
    arguments = TrainingArguments(
        folder, max_steps=3, gradient_accumulation_steps=2, save_strategy="no", report_to="none"
    )
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 16
    return Trainer(tiny_gpt2(), arguments, train_dataset=data, callbacks=[*callbacks])


def train_in(call, trainer):
    token = current_call.set(call)
    try:
        trainer.train()
    finally:
        current_call.reset(token)


def test_a_trainer_that_failed_leaves_nothing_for_its_next_call(tmp_path):
    def pause(_):
        raise ConnectionError

    trainer = small_trainer(tmp_path, SyncCallback())
    shapes = {name: weight.shape for name, weight in trainer.model.named_parameters()}
    failed, sound = Call(pause, shapes), Call(pause, shapes)
    failed.pause_at, failed.copy_from, sound.copy_from = 2, 9, 9
    with pytest.raises(ConnectionError):
        train_in(failed, trainer)
    train_in(sound, trainer)
    assert (failed.steps, sound.steps) == (2, 3)
    assert (failed.copies, sound.copies.keys()) == ({}, shapes.keys())


def test_under_a_stock_server_the_callback_changes_nothing(tmp_path):
    losses = [
        small_trainer(tmp_path, *callbacks).train().training_loss
        for callbacks in ([], [SyncCallback()])
    ]
    assert losses[0] == losses[1]
