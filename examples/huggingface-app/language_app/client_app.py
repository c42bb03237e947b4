"""A stock `ClientApp` around `Trainer`, but for one mod and one callback."""

from tempfile import TemporaryDirectory

from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from transformers import Trainer, TrainingArguments

from flclient.huggingface import SyncCallback
from flclient.mod import hybridflow_mod
from language_app import task

app = ClientApp(mods=[hybridflow_mod])


@app.train()
def train(message: Message, context: Context) -> Message:
    config = context.run_config
    part, parts = (int(context.node_config[key]) for key in ("partition-id", "num-partitions"))
    sequences = task.load_sequences(config, part, parts)
    model = task.load_model(config)
    task.set_arrays(model, message.content.array_records["arrays"])
    # With its default seed, `Trainer` would take the same batches in every round.
    seed = int(str(message.content["config"]["server-round"])) * parts + part
    with TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=int(config["steps"]),
            per_device_train_batch_size=int(config["batch-size"]),
            learning_rate=float(config["learning-rate"]),
            lr_scheduler_type="constant",
            seed=seed,
            data_seed=seed,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = Trainer(model, arguments, train_dataset=sequences, callbacks=[SyncCallback()])
        loss = trainer.train().training_loss
    metrics = MetricRecord({"num-examples": len(sequences), "train-loss": loss})
    content = RecordDict({"arrays": task.get_arrays(model), "metrics": metrics})
    return Message(content, reply_to=message)
