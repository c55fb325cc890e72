"""Which token a model reads before anything else."""

from dataclasses import replace

from lm_dynamics.core.errors import SettingError
from lm_dynamics.models.language_model import LanguageModel
from lm_dynamics.text.subwords import SubwordTokenizer

_BETWEEN_DOCUMENTS = ("<|endoftext|>", "<|end_of_text|>")


def starting_plain_text(
    tokenizer: SubwordTokenizer, named: str | None = None, chat_template: str = ""
) -> SubwordTokenizer:
    """With the start token that its model's plain text has.

    That is what the tokenizer itself puts first, or else the BOS or EOS token that is `named`.
    Tuning for chat may rename those to the marks of a turn, which never preceded plain text.
    """
    if (first := tokenizer.tokenize("a")[:1]) and first == tokenizer.tokenize("")[:1]:
        # A template that only ends a text does not put its token first in "a".
        named = first[0]
    elif named and (named in chat_template or named.startswith("<|im_")):
        known = (token for token in _BETWEEN_DOCUMENTS if token in tokenizer.tokenize(token))
        named = next(known, named)
    return replace(tokenizer, start_token=named)


def with_start(model: LanguageModel, choice: str | None) -> LanguageModel:
    """The model as `load.start_token` has it start."""
    if choice is None:
        return model
    if choice != "none" and choice not in model.vocabulary:
        raise SettingError(
            f"the model does not embed the token {choice!r}.\n"
            "Name one as its vocabulary spells it, or none: load.start_token=TOKEN"
        )
    return replace(model, tokenizer=model.tokenizer.starting_with(choice))
