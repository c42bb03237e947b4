"""A small language model as a Flower app. Each site's text is a package of Python's own library."""

import functools
import math
import sysconfig
from pathlib import Path
from typing import cast

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from flclient.mod import hybridflow_mod
from flclient.sync import synchronize

PACKAGES = ("asyncio", "email", "logging", "multiprocessing", "xml", "http", "urllib", "importlib")
#: ASCII characters; those that the model sees at once; and the windows in a site's batch.
VOCABULARY, WINDOW, BATCH = 128, 48, 8
WIDTH, LAYERS = 96, 3
#: Steps in a call, and the share of each text that is kept for the test.
STEPS, TEST_SHARE = 50, 0.05

app = ClientApp(mods=[hybridflow_mod])


class CausalModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(WINDOW, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY)
        for embedding in (self.tokens, self.positions):
            nn.init.normal_(embedding.weight, std=0.05)

    def forward(self, windows: Tensor) -> Tensor:
        """The mean loss, in nats, of each character given those before it."""
        hidden = self.tokens(windows[:, :-1]) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(WINDOW)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return cross_entropy(self.head(self.norm(hidden)).flatten(0, 1), windows[:, 1:].flatten())


@functools.cache
def windows_of(partition: int) -> tuple[Tensor, Tensor]:
    """All windows of a site's training text, and those of its test text that do not overlap."""
    folder = Path(sysconfig.get_path("stdlib")) / PACKAGES[partition % len(PACKAGES)]
    source = b"".join(path.read_bytes() for path in sorted(folder.rglob("*.py")))
    text = torch.frombuffer(bytearray(source), dtype=torch.uint8).long() % VOCABULARY
    train, test = text.tensor_split([round((1 - TEST_SHARE) * len(text))])
    return train.unfold(0, WINDOW + 1, 1), test.unfold(0, WINDOW + 1, WINDOW)[:128]


def batch(partition: int) -> Tensor:
    windows = windows_of(partition)[0]
    return windows[torch.randint(len(windows), (BATCH,))]


def optimiser_of(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), fused=True)


def descend(
    model: nn.Module, optimiser: torch.optim.Optimizer, windows: Tensor, rate: float, done: float
) -> None:
    """One step, when the share `done` of training is over. The rate warms up, and then decays."""
    optimiser.param_groups[0]["lr"] = rate * min(
        20 * done, 0.1 + 0.9 * math.cos(done * math.pi / 2)
    )
    optimiser.zero_grad()
    model(windows).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1)
    optimiser.step()


def initial_arrays() -> ArrayRecord:
    return ArrayRecord(CausalModel().state_dict())


@torch.no_grad()
def evaluate(_: int, arrays: ArrayRecord) -> MetricRecord:
    model = CausalModel()
    model.load_state_dict(arrays.to_torch_state_dict())
    losses = [float(model(windows_of(partition)[1])) for partition in range(len(PACKAGES))]
    return MetricRecord({"loss": sum(losses) / len(losses)})


@app.train()
def train(message: Message, context: Context) -> Message:
    """The run config has the peak `rate`, and the `steps` over which that decays."""
    model, partition = CausalModel(), int(context.node_config["partition-id"])
    model.load_state_dict(message.content.array_records["arrays"].to_torch_state_dict())
    optimiser, weights = optimiser_of(model), dict(model.named_parameters())
    for key, value in (
        context.state.array_records.get("adam", ArrayRecord()).to_torch_state_dict().items()
    ):
        name, moment = key.split("/")
        optimiser.state[weights[name]][moment] = value
    first = STEPS * (cast(int, message.content["config"]["server-round"]) - 1)
    rate, steps = (float(context.run_config[key]) for key in ("rate", "steps"))
    with synchronize(model, optimiser):
        for step in range(first + 1, first + STEPS + 1):
            descend(model, optimiser, batch(partition), rate, min(step / steps, 1))
    moments = {f"{n}/{k}": v for n, w in weights.items() for k, v in optimiser.state[w].items()}
    context.state["adam"] = ArrayRecord(moments)
    metrics = MetricRecord({"num-examples": STEPS * BATCH})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)
