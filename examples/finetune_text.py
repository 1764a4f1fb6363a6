"""Fine-tunes a Hugging Face model on a CSV with the columns `text` and `label`, and resumes in mid-epoch.

python examples/finetune_text.py reviews.csv --out run
python examples/finetune_text.py reviews.csv --out run --resume run/checkpoint-100
"""

import argparse
import json
from pathlib import Path
from typing import Any

import colfeed
import transformers

SQL = """SELECT coalesce(text, '') AS text, vocab(label) AS labels,
    split(_line, train => 0.8, valid => 0.2) AS split FROM data"""
STATE_FILE = "loader.json"


class LoaderTrainer(transformers.Trainer):
    """The loaders make the batches and share them among the processes, so they need no DataLoader."""

    def get_train_dataloader(self) -> Any:
        return self.train_dataset

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self.eval_dataset

    def num_examples(self, dataloader: Any) -> int:
        return int(dataloader.rows)


class SaveLoaderState(transformers.TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **others: Any) -> None:
        if state.is_world_process_zero:
            path = Path(args.output_dir, f"checkpoint-{state.global_step}", STATE_FILE)
            path.write_text(json.dumps(others["train_dataloader"].state_dict()), encoding="utf-8")


def accuracy(evaluated: Any) -> dict[str, float]:
    return {"accuracy": (evaluated.predictions.argmax(1) == evaluated.label_ids).mean()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv")
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--out", default="run")
    parser.add_argument("--save-steps", type=int, default=100)
    parser.add_argument("--resume", help="a checkpoint's folder")
    args = parser.parse_args()
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)

    def tokenized(batch: dict[str, Any]) -> dict[str, Any]:
        tokens = tokenizer(batch["text"], padding=True, truncation=True, max_length=128, return_tensors="pt")
        return {**tokens, "labels": batch["labels"]}

    tables = {"data": args.csv}
    train = colfeed.Loader(SQL, tables, split="train", batch_size=32, shuffle=True, map=tokenized)
    valid = colfeed.Loader(SQL, tables, split="valid", fit=train, world_size=1, map=tokenized)
    classes = dict(enumerate(train.schema["labels"].vocabularies[0].values))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, id2label=classes)
    if args.resume:
        train.load_state_dict(json.loads(Path(args.resume, STATE_FILE).read_text(encoding="utf-8")))

    # The loader goes straight to its next row, so Trainer must not skip batches too.
    arguments = transformers.TrainingArguments(
        args.out, num_train_epochs=2, save_steps=args.save_steps, ignore_data_skip=True, report_to="none"
    )
    trainer = LoaderTrainer(
        model,
        arguments,
        train_dataset=train,
        eval_dataset=valid,
        callbacks=[SaveLoaderState()],
        compute_metrics=accuracy,
    )
    trainer.train(resume_from_checkpoint=args.resume)
    trainer.save_model()
    print(f"validation accuracy {trainer.evaluate()['eval_accuracy']:.3f}")


if __name__ == "__main__":
    main()
