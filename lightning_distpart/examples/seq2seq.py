"""Fine-tunes T5 on several streamed tasks, scores each task exactly, and writes its predictions in order.

data holds TASK/train/*.jsonl and TASK/test/*.jsonl, with a "source" and a "target" in each line. Without it, three toy
tasks are made.

--model is a name on the Hugging Face Hub, or a folder. --devices may be any number up to --virtual-devices.
A --temperature above 1 gives small tasks more than their share. --max-tokens counts a batch's sources and targets
together, and --max-new-tokens is for one prediction. The model and the results go to --output.
"""

import argparse
import json
import operator
from functools import partial
from pathlib import Path
from typing import Any

import lightning as L
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, DataCollatorForSeq2Seq

from lightning_distpart import (
    Bucketed,
    MultiTask,
    PartitionedDataModule,
    Stream,
    gather_predictions,
    token_weight,
)
from lightning_distpart.examples.common import command_line, leave_other_ranks, make_trainer
from lightning_distpart.examples.toy_tasks import write_toy_tasks


def tokenise(tokenizer: Any, task: str, pair: dict[str, str]) -> tuple[dict[str, list[int]], str]:
    """Return the model's inputs and labels, and the target as text."""
    return dict(tokenizer(f"{task}: {pair['source']}", text_target=pair["target"])), pair["target"]


def lengths(sample: tuple[dict[str, list[int]], str]) -> tuple[int, int]:
    tokens, _ = sample
    return len(tokens["input_ids"]), len(tokens["labels"])


def collate(tokenizer: Any, samples: list[Any]) -> tuple[dict[str, torch.Tensor], tuple[str, ...]]:
    tokens, targets = zip(*samples, strict=True)
    return dict(DataCollatorForSeq2Seq(tokenizer)(tokens)), targets


def make_data(folder: Path, options: argparse.Namespace, tokenizer: Any) -> PartitionedDataModule:
    """Stream each task's files, in batches that fit a token budget."""
    tasks = sorted(path.parent.name for path in folder.glob("*/train"))
    if not tasks:
        raise FileNotFoundError(f"{folder} holds no task. Give each one a folder, with train and test in it.")

    def batches(task: str, split: str, **stream_options: Any) -> Bucketed:
        transform = partial(tokenise, tokenizer, task)
        stream = Stream.from_files(folder / task / split / "*.jsonl", transform=transform, **stream_options)
        return Bucketed(stream, lengths, max_tokens=options.max_tokens, on_oversize="isolate")

    # The temperature flattens the tasks' sizes, so those have to be counted.
    train = {task: batches(task, "train", sizes="count", shuffle_buffer=200) for task in tasks}
    test = MultiTask({task: batches(task, "test") for task in tasks})
    return PartitionedDataModule(
        train=MultiTask(train, temperature=options.temperature, steps_per_epoch=options.steps),
        test=test,
        predict=test,
        collate_fn=partial(collate, tokenizer),
        virtual_devices=options.virtual_devices,
    )


class FineTuner(L.LightningModule):
    """Takes the batches of a MultiTask, which are `{"task": name, "batch": ...}`."""

    def __init__(self, options: argparse.Namespace, tokenizer: Any) -> None:
        super().__init__()
        self.options = options
        self.tokenizer = tokenizer
        self.model = AutoModelForSeq2SeqLM.from_pretrained(options.model).train()  # it comes with dropout off

    def loss(self, tokens: dict[str, torch.Tensor]) -> tuple[torch.Tensor, int]:
        """Return the mean loss over the target tokens, and their number."""
        return self.model(**tokens).loss, int((tokens["labels"] != -100).sum())

    def training_step(self, mixed: dict[str, Any]) -> torch.Tensor:
        tokens, _ = mixed["batch"]
        loss, count = self.loss(tokens)
        self.log("train_loss", loss, prog_bar=True)
        return loss * token_weight(count)

    def test_step(self, mixed: dict[str, Any]) -> None:
        task = mixed["task"]
        tokens, targets = mixed["batch"]
        loss, count = self.loss(tokens)
        right = sum(map(operator.eq, self.predict_step(mixed), targets))
        # batch_size is each value's weight in the mean: tokens for the loss, and samples for the matches.
        self.log(f"{task}/loss", loss, batch_size=count)
        self.log(f"{task}/exact_match", right / len(targets), batch_size=len(targets))

    def predict_step(self, mixed: dict[str, Any]) -> list[str]:
        tokens, _ = mixed["batch"]
        answers = self.model.generate(
            tokens["input_ids"], attention_mask=tokens["attention_mask"], max_new_tokens=self.options.max_new_tokens
        )
        return self.tokenizer.batch_decode(answers, skip_special_tokens=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.options.learning_rate)


def main() -> None:
    parser = command_line(
        __doc__,
        model="google-t5/t5-small",
        virtual_devices=2,
        steps=90,
        temperature=2.0,
        max_tokens=256,
        max_new_tokens=32,
        learning_rate=1e-3,
        output=Path("runs/seq2seq"),
    )
    parser.add_argument("data", nargs="?", type=Path)
    options = parser.parse_args()
    output = options.output
    L.seed_everything(0)
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = FineTuner(options, tokenizer)
    data = make_data(options.data or write_toy_tasks(output / "data"), options, tokenizer)
    trainer = make_trainer(options, max_epochs=1, gradient_clip_val=1.0)
    trainer.fit(model, data)
    if trainer.is_global_zero:
        for part in (model.model, tokenizer):
            part.save_pretrained(output / "model")
    (metrics,) = trainer.test(model, data)
    predictions = gather_predictions(trainer, trainer.predict(model, data))
    leave_other_ranks(trainer)
    (output / "metrics.json").write_text(json.dumps(metrics, indent=2))
    for task, answers in predictions.items():
        lines = (json.dumps({"prediction": answer}) + "\n" for answer in answers)
        (output / f"{task}.predictions.jsonl").write_text("".join(lines))
    print(f"The model, the metrics and each task's predictions are in {output}")


if __name__ == "__main__":
    main()
