"""Fine-tuning SmolLM2-135M with LoRA, beside Hugging Face's Trainer and TRL.

By default all contenders make the same few updates, and the clock and the peak memory count from loading the model.
--race compares a tuned TRL run with `composer finetune`, which stops once it has reached the loss given as --target.
Scoring is not timed. --holdout scores on the last training samples, where --tune searches for TRL's settings.
"""

import contextlib
import io
import json
import math
import random
import resource
import tempfile
import time
from pathlib import Path

import _harness
import _tuning
import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SAME = {"lr": 2e-4, "batch": 8, "rank": 16, "layers": 30, "samples": 32}
START = {"lr": 1e-3, "batch": 2, "rank": 16, "layers": 30, "samples": 48}  # of the search
FOUND = START | {"lr": 2e-3, "samples": 160}
OURS = {
    "composer": ["SequencePacking", "ChunkedCrossEntropy"],
    "composer-micro": ["SequencePacking", "ChunkedCrossEntropy"],
    "composer-packing": ["SequencePacking"],
    "composer-chunking": ["ChunkedCrossEntropy"],
}
TRAINERS = ["trainer", "trainer-grouped"]
TRL = ["trl", "trl-grouped", "trl-flat", "trl-single"]
SCORED, MOST_TOKENS = 50, 1024


def rows_of(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def encoded(tokenizer, row):
    """Return a sample of one turn, with labels for the answer and the token that ends it."""
    chat = row.get("messages") or [
        {"role": "user", "content": row["question"]},
        {"role": "assistant", "content": row["answer"]},
    ]
    prompt = len(tokenizer.apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])
    ids = tokenizer.apply_chat_template(chat)["input_ids"]
    return {"input_ids": ids[:MOST_TOKENS], "labels": ([-100] * prompt + ids[prompt:-1] + [-100])[:MOST_TOKENS]}


@torch.no_grad()
def loss_on(network, samples):
    inner, was_training, total, count = network.get_base_model(), network.training, 0.0, 0
    network.eval()
    for sample in samples:
        ids, labels = (torch.tensor(sample[key], device=inner.device) for key in ("input_ids", "labels"))
        scored = labels[1:] >= 0
        logits = inner.lm_head(inner.model(ids[None, :-1], use_cache=False).last_hidden_state[0, scored])
        total += torch.nn.functional.cross_entropy(logits.float(), labels[1:][scored], reduction="sum").item()
        count += len(logits)
    network.train(was_training)
    return total / count


def adapted(settings):
    import peft
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, use_cache=False)
    upper = "|".join(map(str, range(network.config.num_hidden_layers)[-settings.layers :]))
    lora = {"r": settings.rank, "lora_alpha": 2 * settings.rank, "target_modules": rf".*layers\.({upper})\..*_proj"}
    return peft.get_peft_model(network, peft.LoraConfig(task_type="CAUSAL_LM", **lora))


def theirs(contender, network, tokenizer, samples, settings, folder):
    """Train with the Trainer or TRL. Grouping gets its best case, in which all samples are sorted by length."""
    import transformers

    library, _, variant = contender.partition("-")
    at_once = 1 if variant == "single" else settings.batch
    samples = sorted(samples, key=lambda one: -len(one["labels"])) if variant == "grouped" else samples
    arguments = {
        "num_train_epochs": 1,
        "per_device_train_batch_size": at_once,
        "gradient_accumulation_steps": settings.batch // at_once,
        "learning_rate": settings.lr,
        "warmup_steps": len(samples) // settings.batch // 20,
        "optim": "adamw_torch_fused",
        "train_sampling_strategy": "sequential",
        "activation_checkpointing": False,
        "bf16": _harness.has_bf16(),
        "use_cpu": _harness.device() == "cpu",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    if library == "trainer":
        collator = transformers.DataCollatorForSeq2Seq(tokenizer)
        transformers.Trainer(network, transformers.TrainingArguments(folder, **arguments), collator, samples).train()
        return
    import datasets
    import trl

    config = trl.SFTConfig(folder, padding_free=variant == "flat", max_length=None, **arguments)
    trl.SFTTrainer(
        network, config, train_dataset=datasets.Dataset.from_list(samples), processing_class=tokenizer
    ).train()


def ours(contender, network, tokenizer, samples, settings, _folder):
    import transformers

    import composer

    model, collator = composer.models.HuggingFaceModel(network), transformers.DataCollatorForSeq2Seq(tokenizer)
    methods = [getattr(composer.algorithms, name)() for name in OURS[contender]]
    composer.Trainer(
        model=model,
        train_dataloader=torch.utils.data.DataLoader(samples, settings.batch, collate_fn=collator),
        optimizers=torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=0, fused=True),
        schedulers=composer.optim.LinearScheduler(),
        algorithms=[*methods, composer.algorithms.GradientClipping("norm", 1.0)],
        device_train_microbatch_size=2 if contender == "composer-micro" else None,
        precision="auto",
        max_duration="1ep",
        progress_bar=False,
    ).fit()


class Finished(Exception):
    """The bare command has reached its target, or its time is up."""


def watch():
    """Return a callback that scores the run now and then, off the clock."""
    import composer

    class Watch(composer.Callback):
        def batch_end(self, state, logger):
            seconds = time.perf_counter() - watch.began
            if seconds >= watch.every * (len(watch.curve) + 1):
                watch.curve.append((seconds, loss_on(state.model.model, watch.scored)))
                watch.began = time.perf_counter() - seconds
                if watch.curve[-1][1] <= watch.target or seconds >= watch.limit:
                    raise Finished

    return Watch()


def command(rows, scored, seed, options, folder):
    import composer

    data = Path(folder, "train.jsonl")
    data.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    every = 5 if options.quick else 100
    vars(watch).update(scored=scored, target=options.target, every=every, limit=3 * every, curve=[])
    settings = {"callbacks.__main__:watch": {}, **dict(options.set)}
    watch.began = time.perf_counter()
    with contextlib.suppress(Finished):
        composer.finetune(MODEL, data, Path(folder, "run"), seed=seed, settings=settings)
    return dict(zip(["seconds", "loss"], watch.curve[-1], strict=True)) | {"curve": watch.curve}


def warm_up(contender):
    """Import what the contender will need, and return the tokenizer."""
    import huggingface_hub
    import peft  # noqa: F401
    from transformers import AutoTokenizer, LlamaForCausalLM, Trainer  # noqa: F401

    if contender in TRL:
        from trl import SFTTrainer  # noqa: F401
    elif contender not in TRAINERS:
        import composer

        composer.Trainer, composer.models.HuggingFaceModel, composer.algorithms.SequencePacking  # noqa: B018
    huggingface_hub.hf_hub_download(MODEL, "model.safetensors")
    _harness.keep_freed_memory()
    return AutoTokenizer.from_pretrained(MODEL)


def peak_megabytes():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10


def measure(contender, seed, options):
    tokenizer, rows = warm_up(contender), rows_of(options.data / "train.jsonl")
    held = rows[-SCORED:] if options.holdout or not options.race else rows_of(options.data / "test.jsonl")
    rows = rows[:-SCORED] if options.holdout else rows
    scored = [encoded(tokenizer, row) for row in held[: SCORED if options.race and not options.quick else 2]]
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        if contender == "command":
            return command(rows, scored, seed, options, folder)
        settings = _tuning.settings(FOUND if options.race else SAME, options)
        chosen = random.Random(seed if options.race else 0).sample(rows, 8 if options.quick else settings.samples)
        torch.manual_seed(seed)
        before, began = peak_megabytes(), time.perf_counter()
        network, samples = adapted(settings), [encoded(tokenizer, row) for row in chosen]
        (ours if contender in OURS else theirs)(contender, network, tokenizer, samples, settings, folder)
        _harness.synchronize()
        seconds, megabytes = time.perf_counter() - began, peak_megabytes() - before
    tokens = sum(len(one["labels"]) for one in samples)
    return {"seconds": seconds, "megabytes": megabytes, "tokens": tokens, "loss": loss_on(network, scored)}


def main():
    parser = _harness.parser(__doc__)
    parser.add_argument("--data", type=Path, help="a folder with train.jsonl and, for --race, test.jsonl")
    parser.add_argument("--race", action="store_true", help="train to a loss, in place of making the same updates")
    parser.add_argument("--target", type=float, default=-math.inf, help="the loss at which the command stops")
    _tuning.add_options(parser, [*OURS, "command", *TRAINERS, *TRL])
    options = _harness.parse(parser, measure)
    if options.data is None:
        print("Leaving out language models: pass --data (see docs/benchmarks.md).")
        return
    if options.tune:
        moves = [[{"lr": 2.5e-3}], [{"batch": 4}], [{"layers": 15, "samples": 60}]]
        _tuning.search("trl-single", START, moves, lambda run: run["loss"], options.peers)
        return
    own, peers = (["command"], ["trl-single"]) if options.race else ([*OURS, *TRAINERS], TRL)
    runs = _harness.in_turn(options, _tuning.chosen(options, own), _tuning.chosen(options, peers))
    if "command" in runs:
        runs["composer"] = runs.pop("command")
    target = options.target if math.isfinite(options.target) else math.inf
    _harness.report_race(options, runs, lambda own: _harness.median(own, "loss") <= target)


if __name__ == "__main__":
    main()
