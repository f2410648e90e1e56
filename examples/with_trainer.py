"""Fine-tunes a published text model with transformers' Trainer, changed by one line.

pip install "staticgraph[torch]" transformers accelerate
python examples/with_trainer.py [--eager]

It learns whether a sentence of Python's manual comes from a page on a statement. Each batch is padded to its longest
sentence, and the Trainer adds up gradients, clips them and evaluates as it always does.
"""

import argparse
import random
import re
import tempfile
import time
from pydoc_data.topics import topics

import transformers

import staticgraph as sg


def sentences():
    """Each with whether its topic is a statement."""
    found = {}
    for text in topics.values():
        for part in re.split(r"(?<=\.)\s", text):
            if 6 <= len(words := part.split()) <= 30:
                found[" ".join(words)] = int("statement" in text.partition("\n")[0])
    return random.Random(0).sample(sorted(found.items()), len(found))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--model", default="sentence-transformers/all-MiniLM-L6-v2", help="a name on the hub, or a folder"
    )
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--eager", action="store_true", help="leave staticgraph out, to compare")
    args = parser.parse_args()

    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(args.model, num_labels=2)
    if not args.eager:
        model.compile(backend="staticgraph")

    rows = [dict(tokenizer(text), labels=label) for text, label in sentences()]
    with tempfile.TemporaryDirectory() as folder, sg.watch_torch() as report:
        settings = transformers.TrainingArguments(
            folder,
            max_steps=args.steps,
            gradient_accumulation_steps=2,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
        )
        trainer = transformers.Trainer(model, settings, None, rows[200:], rows[:200], processing_class=tokenizer)
        start = time.perf_counter()
        trainer.train()
        print(f"held-out loss {trainer.evaluate()['eval_loss']:.4f} after {time.perf_counter() - start:.1f} s")
    print(report)


if __name__ == "__main__":
    main()
