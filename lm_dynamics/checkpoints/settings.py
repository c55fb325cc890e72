"""Overrides for what someone else's checkpoint leaves open."""

from typing import ClassVar, Literal

from lm_dynamics.core.settings import Settings
from lm_dynamics.models.settings import GateActivation


class LoadSettings(Settings):
    """Each is worked out from the checkpoint and its vocabulary unless it is set."""

    section: ClassVar[str] = "load"

    weights: str | None = None
    """The key that holds the model, in a file with several (say, `model` and `ema`)."""
    embedding: str | None = None
    """The name of the embedding matrix, or `none` for one-hot input."""
    decoder: str | None = None
    """The name of the decoder matrix, `tied` to use the embedding, or `none` to go without."""
    layers: tuple[str, ...] = ()
    """The recurrent modules' names from bottom to top, where shapes and names do not order them."""
    ignore: tuple[str, ...] = ()
    """Names or patterns of tensors that play no part in predicting the next token."""
    gate_order: str | None = None
    """A home-made cell's row blocks, in order: PyTorch's are `ifgo` (LSTM) and `rzn` (GRU)."""
    state_first: bool | None = None
    """Whether a home-made cell has the state before the input: in the columns of its one matrix,
    or as saved, where names and shapes do not tell its two matrices apart."""
    transposed: bool | None = None
    """Whether a cell applies its square matrices, one for each gate, as `x @ W`."""
    reset_after: bool | None = None
    """Whether a GRU's candidate reads `r * (U h)`, as in PyTorch, instead of `U (r * h)`."""
    update_keeps: bool | None = None
    """Whether a GRU's update gate keeps the old state, as in PyTorch, or lets in the new one."""
    gate_activation: GateActivation | None = None
    """The gates' function. Keras's hard sigmoid has a slope of 1/5 before version 3, then 1/6."""
    nonlinearity: Literal["tanh", "relu"] | None = None
    """A plain RNN's activation, which a state dict does not record."""
    keras_config: str | None = None
    """A file that holds `model.to_json()`, for Keras weights that were saved without it."""
    verify: bool = True
    """Whether a copy of a live module is run once, to confirm that we compute what it does."""
    level: Literal["word", "char"] | None = None
    """Whether the model reads words or characters."""
    lowercase: bool | None = None
    """Whether the model reads lower-cased text."""
    punctuation: bool | None = None
    """Whether a word model reads punctuation. False drops what Keras's tokenizer drops."""
    spaces: Literal["original", "between_words", "none"] | None = None
    """Which spaces a character model reads."""
    eos: Literal["paragraph", "sentence", "none"] | None = None
    """What the end token followed in the model's training text."""
    eos_token: str | None = None
    """The end token, if it has an unusual name."""
    start_token: str | None = None
    """The token that any kind of model reads before anything else, or `none` for no token."""
    unknown_token: str | None = None
    """The token that stands for unknown words, if it has an unusual name."""
    space_token: str | None = None
    """What a character vocabulary has in place of the space, such as `_`."""
    style: Literal["plain", "wikitext", "gulordava", "fastai"] | None = None
    """How raw text is cut into words to match the vocabulary."""
    vocab_encoding: str | None = None
    """The vocabulary file's encoding."""
