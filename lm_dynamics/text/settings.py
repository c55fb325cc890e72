"""The `data` section of the configuration."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeInt

from lm_dynamics.core.settings import Settings


class DataSettings(Settings):
    """Which text is used, and how it is read and divided."""

    section: ClassVar[str] = "data"

    path: str | None = None
    """A text file, a folder of documents, a folder with train/valid/test files, JSON Lines or a
    MediaWiki dump, compressed or not; or a name such as `wikitext2`. Unset: the sample corpus."""
    seed: NonNegativeInt = 0
    """Decides the splits, the probe text, the taggers and the trials. A corpus that a run trained
    the model on keeps that run's split."""
    vocab_size: Annotated[int, Field(ge=3)] | None = 50_000
    """The most tokens in the vocabulary, `<unk>` and `<eos>` included, or in a learned BPE.
    `null`: all of them."""
    tokenizer: str | None = None
    """A subword tokeniser to train with: `hf:ORG/NAME`, a folder or a tokenizer.json. Unset: a
    byte-level BPE is learned from the training split."""
    split: Literal["document", "paragraph"] = "document"
    """The unit that is assigned to training, validation or test, unless the corpus comes split."""
    encoding: str | None = None
    """The files' character encoding, such as `utf-8` or `cp1252`. Unset: detected."""
    document_separator: str | None = None
    """A line that holds only this ends a document. The empty string means a blank line."""
    text_field: str = "text"
    """The field of a JSON Lines record that holds its text."""
    topic_field: str = "topic"
    """The field of a JSON Lines record that holds its topic, if it has one."""
    tokenized: bool | None = None
    """Whether the words are separated by spaces already and must stay as they are. Unset:
    detected from the spacing of the punctuation."""
    lines: Literal["auto", "wrapped", "paragraphs", "sentences"] = "auto"
    """What the lines are: parts of hard-wrapped paragraphs, whole paragraphs or whole sentences."""
    lowercase: bool = False
    """Whether the corpus is put in lower case. The model of a corpus that is in lower case, as
    written or by this setting, reads every other text in lower case too."""
    spaces: Literal["original", "between_words", "none"] | None = None
    """Where a character model or a learned BPE reads a space. Unset: `original` for raw text and
    `between_words` for tokenised text."""
    eos: Literal["paragraph", "sentence", "none"] | None = None
    """What `<eos>` follows. Unset: each paragraph, or each sentence if the lines are sentences."""

    def check_for(self, level: str, fine_tuned: bool) -> None:
        """Raise a ValueError if a model of that level cannot be trained with these settings."""
        if self.tokenizer and fine_tuned:
            raise ValueError("init= brings its own tokeniser.\nLeave out data.tokenizer.")
        if self.tokenizer and level != "subword":
            raise ValueError(
                f"data.tokenizer cuts text into subwords, but model.level is {level}.\n"
                "Add model.level=subword, or leave out data.tokenizer."
            )
        if self.tokenizer and (self.lowercase or self.spaces):
            raise ValueError(
                "data.tokenizer decides case and spaces itself.\n"
                "Leave out data.lowercase and data.spaces, or let a BPE be learned."
            )
        if level != "subword" or self.tokenizer or fine_tuned:
            return
        if self.spaces == "none":
            raise ValueError("subwords keep their spaces.\nLeave out data.spaces=none.")
        if self.vocab_size is not None and self.vocab_size < 256:
            raise ValueError(
                f"data.vocab_size={self.vocab_size} is too small for subwords, which start from "
                "the 256 bytes.\nRaise it, or choose model.level=char."
            )
