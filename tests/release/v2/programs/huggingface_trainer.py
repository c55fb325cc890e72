"""Probe a transformer while the Hugging Face Trainer trains it.

It needs: pip install "lm-dynamics[hf]" accelerate
"""

from tokenizers import ByteLevelBPETokenizer
from toy_corpus import toy_corpus
from transformers import (
    GPT2Config,
    GPT2LMHeadModel,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

import lm_dynamics


class Probes(TrainerCallback):
    """Its arguments are those of `Recorder`. With several processes, the first does the work."""

    def __init__(self, data, tokenizer, out, **settings):
        self.arguments, self.settings, self.recorder = (data, tokenizer, out), settings, None

    def on_train_begin(self, args, state, control, model, **kwargs):
        if state.is_world_process_zero:
            span = {"max_steps": state.max_steps, "first_step": state.global_step}
            self.recorder = lm_dynamics.Recorder(model, *self.arguments, **span, **self.settings)

    def on_step_end(self, args, state, control, **kwargs):
        if self.recorder:
            self.recorder.step(tokens=state.num_input_tokens_seen or None)

    def on_save(self, args, state, control, **kwargs):
        if self.recorder:
            self.recorder.flush()

    def on_train_end(self, args, state, control, **kwargs):
        if self.recorder:
            self.recorder.close()


def main():
    corpus, _ = toy_corpus()
    texts = [path.read_text() for path in sorted(corpus.iterdir())]
    pieces = ByteLevelBPETokenizer()
    pieces.train_from_iterator(texts, 350, special_tokens=["<|end|>"], show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=pieces._tokenizer, eos_token="<|end|>")
    ids = tokenizer("".join(texts))["input_ids"]
    windows = [[0, *ids[start : start + 63]] for start in range(0, len(ids) - 63, 63)]

    shape = {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64}
    config = GPT2Config(vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=0, **shape)
    arguments = TrainingArguments(
        "runs/trainer", max_steps=60, learning_rate=0.01, save_strategy="no", disable_tqdm=True
    )
    Trainer(
        GPT2LMHeadModel(config),
        arguments,
        train_dataset=[{"input_ids": window, "labels": window} for window in windows],
        callbacks=[Probes(corpus, tokenizer, "runs/huggingface", steps=[0, 10])],
    ).train()
    print(*lm_dynamics.Results.read("runs/huggingface").findings(), sep="\n")


if __name__ == "__main__":
    main()
