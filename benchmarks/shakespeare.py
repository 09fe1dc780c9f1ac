"""Tiny Shakespeare to a validation loss of 1.88: tuned plain loops, and the recipe shakespeare_fast.

All train a GPT-2 of 4 layers, 4 heads and width 128 without biases, on windows of 64 characters. The clock runs from
building the model to the last step, without imports. The score is the loss on the whole last tenth of the text.
--holdout scores on the last tenth of the training text instead, where --tune searches for the baselines' settings.
FLOP/s counts the matrix products of the model's forward and backward passes, and not the optimizer's.
"""

import math
import time

import _harness
import _tuning
import torch
from torch import nn
from torch.nn import functional as F

LAYERS, HEADS, WIDTH, CONTEXT = 4, 4, 128, 64
QUICK_STEPS, TARGET = 10, 1.88
ADAMW = {
    "lr": 4.5e-3,
    "beta1": 0.8,
    "beta2": 0.99,
    "weight_decay": 0.0,
    "clip": None,
    "batch": 12,
    "bf16": "auto",
    "std": 0.07,
    "embedding_std": 0.1,
    "warm_up": 100,
    "decay": 0.8,
    "steps": 725,
}
MUON = {"lr": 5e-3, "muon_lr": 0.022, "momentum": 0.9, "ns_steps": 3, "warm_up": 15, "embedding_std": 0.05}
SETTINGS = {
    "composer": {"steps": None},  # the recipe's own
    "plain": ADAMW,
    "plain muon": {**ADAMW, **MUON, "steps": 475},
}
MOVES = {
    "plain": [
        [{"lr": 2e-3}, {"lr": 4.5e-3}],
        [{"beta1": 0.8}, {"beta1": 0.7}],
        [{"std": 0.05}, {"std": 0.1}],
        [{"embedding_std": 0.05}, {"embedding_std": 0.1}],
        [{"beta2": 0.95}, {"clip": 1.0}],
        [{"warm_up": 30}, {"warm_up": 200}],
        [{"decay": 0.4}, {"decay": 0.8}],
        [{"batch": 8, "steps": 1088}, {"batch": 18, "steps": 483}],  # as many tokens
        [{"weight_decay": 0.1}, {"lr": 4.5e-3}, {"lr": 6e-3}],
    ],
    "plain muon": [[{"muon_lr": 0.01}, {"embedding_std": 0.1}], [{"muon_lr": 0.015}, {"momentum": 0.8}]],
}
MODEL = "model.create_gpt2"
ABLATIONS = {
    "without_muon": {
        "optimizer.Muon": None,
        "optimizer.AdamW": {"lr": 0.005, "betas": [0.9, 0.99], "weight_decay": 0.0, "fused": True},
    },
    "without_wide_init": {f"{MODEL}.embedding_std": 0.02, f"{MODEL}.model_config.initializer_range": 0.02},
    "without_bf16": {"trainer.precision": "fp32"},
    "without_modern_transformer": {"algorithms.ModernTransformer": None},
    "without_matmul_attention": {"algorithms.MatmulAttention": None},
    "without_hold": {"scheduler.LinearWithWarmupScheduler.hold_until": None},
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm_1, self.norm_2 = nn.LayerNorm(WIDTH, bias=False), nn.LayerNorm(WIDTH, bias=False)
        self.qkv, self.attention_out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH, bias=False)
        self.mlp_in, self.mlp_out = nn.Linear(WIDTH, 4 * WIDTH, bias=False), nn.Linear(4 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        q, k, v = (part.unflatten(2, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norm_1(x)).chunk(3, dim=2))
        x = x + self.attention_out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp_out(F.gelu(self.mlp_in(self.norm_2(x))))


class GPT(nn.Module):
    def __init__(self, vocab_size, settings):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))
        for name, weight in self.named_parameters():
            if weight.ndim == 2:
                std = settings.std if name.startswith("blocks") else settings.embedding_std
                nn.init.normal_(weight, std=std / math.sqrt(2 * LAYERS) if name.endswith("_out.weight") else std)

    def forward(self, ids):
        return F.linear(self.blocks(self.tokens(ids) + self.positions.weight[: ids.shape[1]]), self.tokens.weight)


def plain_optimizers(model, settings):
    """Return AdamW and, if the settings have a rate for it, torch's own Muon for the hidden matrices."""
    hidden = [weight for weight in model.blocks.parameters() if weight.ndim == 2]
    rest = [model.tokens.weight, model.positions.weight, *(p for p in model.blocks.parameters() if p.ndim == 1)]
    adamw = {"lr": settings.lr, "betas": (settings.beta1, settings.beta2), "weight_decay": 0.0, "fused": True}
    if "muon_lr" not in settings:
        groups = [{"params": hidden, "weight_decay": settings.weight_decay}, {"params": rest}]
        return [torch.optim.AdamW(groups, **adamw)]
    muon = {"weight_decay": settings.weight_decay, "momentum": settings.momentum, "ns_steps": settings.ns_steps}
    return [torch.optim.Muon(hidden, settings.muon_lr, **muon), torch.optim.AdamW(rest, **adamw)]


def train_plain(tokens, vocab_size, seed, settings, options):
    steps = QUICK_STEPS if options.quick else settings.steps
    bf16 = _harness.has_bf16() if settings.bf16 == "auto" else settings.bf16
    _harness.keep_freed_memory()
    _harness.faster_attention()
    torch.manual_seed(seed)
    start = time.perf_counter()
    model = GPT(vocab_size, settings).to(tokens.device)
    optimizers, factor = plain_optimizers(model, settings), _tuning.trapezoid(steps, settings.warm_up, settings.decay)
    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, factor) for optimizer in optimizers]
    windows = tokens.unfold(0, CONTEXT + 1, 1)
    for _ in range(steps):
        rows = windows[torch.randint(len(windows), (settings.batch,), device=tokens.device)]
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=bf16):
            loss = F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        if settings.clip:
            nn.utils.clip_grad_norm_(model.parameters(), settings.clip)
        for optimizer, scheduler in zip(optimizers, schedulers, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    _harness.synchronize()
    return model, steps * settings.batch, time.perf_counter() - start


def train_recipe(changes, vocab_size, seed, options):
    import transformers.models.gpt2.modeling_gpt2  # noqa: F401  # it is imported on first use, which would be timed

    from composer_recipes import build_trainer, load_recipe, resolve

    changes = changes | {"trainer.seed": seed, f"{MODEL}.model_config.vocab_size": vocab_size}
    changes |= {"data.text_file.root": str(options.text), "data.text_file.eval_split": False}
    changes |= {"data.text_file.held_out": 0.19} if options.holdout else {}
    if steps := QUICK_STEPS if options.quick else _tuning.settings(SETTINGS["composer"], options).steps:
        changes["trainer.max_duration"] = f"{steps}ba"
    recipe = resolve(load_recipe("shakespeare_fast").override(changes))  # imports the plugins
    start = time.perf_counter()
    trainer = build_trainer(recipe, progress_bar=False)
    trainer.fit()
    _harness.synchronize()
    seconds, model = time.perf_counter() - start, trainer.state.model.eval()
    return lambda ids: model({"input_ids": ids}).logits, int(trainer.state.timestamp.sample), seconds


@torch.no_grad()
def score(logits_of, tokens):
    """Return the mean loss of every token after the first, each predicted once."""
    whole, rest = divmod(len(tokens) - 1, CONTEXT)
    batches = [*tokens.unfold(0, CONTEXT + 1, CONTEXT).split(32), *([tokens[None, whole * CONTEXT :]] if rest else [])]
    losses = [F.cross_entropy(logits_of(rows[:, :-1]).mT, rows[:, 1:], reduction="sum") for rows in batches]
    return float(sum(losses)) / (len(tokens) - 1)


def flops_per_window(vocab_size):
    multiply_adds = LAYERS * (12 * WIDTH**2 + 2 * CONTEXT * WIDTH) + vocab_size * WIDTH  # per token, forward
    return 6 * multiply_adds * CONTEXT


def measure(contender, seed, options):
    text = options.text.read_text(encoding="utf-8-sig")
    index = {character: place for place, character in enumerate(sorted(set(text)))}
    tokens, cut = torch.tensor([index[character] for character in text], device=_harness.device()), int(0.9 * len(text))
    if options.holdout:
        tokens, cut = tokens[:cut], int(0.81 * len(text))
    torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # the first optimizer imports torch._dynamo
    if contender in MOVES:
        settings = _tuning.settings(SETTINGS[contender], options)
        model, windows, seconds = train_plain(tokens[:cut], len(index), seed, settings, options)
    else:
        model, windows, seconds = train_recipe(ABLATIONS.get(contender, {}), len(index), seed, options)
    loss = score(model, tokens[cut : cut + 2000] if options.quick else tokens[cut:])
    flops = flops_per_window(len(index)) * windows / seconds
    speed = {"GFLOP/s": flops / 1e9, "peak GFLOP/s": _harness.matmul_peak() / 1e9}
    return {"seconds": seconds, "loss": loss, "windows": windows, **speed}


def main():
    parser = _harness.parser(__doc__)
    _harness.add_data_options(parser, "text")
    _tuning.add_options(parser, [*SETTINGS, *ABLATIONS])
    parser.add_argument("--ablate", action="store_true", help="run the recipe without each ingredient instead")
    options = _harness.parse(parser, measure)
    if options.tune:
        for contender in _tuning.chosen(options, list(MOVES)):
            _tuning.search(contender, SETTINGS[contender], MOVES[contender], lambda run: run["loss"])
        return
    runs = _harness.in_turn(options, _tuning.chosen(options, ["composer", *(ABLATIONS if options.ablate else MOVES)]))
    _harness.report_race(options, runs, lambda own: _harness.median(own, "loss") <= TARGET)


if __name__ == "__main__":
    main()
