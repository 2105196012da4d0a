"""Hugging Face's text models as encoders."""

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torch_unlearn.core.ids import id_hashes
from torch_unlearn.core.pool import seating
from torch_unlearn.data.preparation import Alone, may_be_tokens
from torch_unlearn.errors import UnlearningError, require

# A text, or its token numbers without padding.
Text = str | tuple[int, ...]

# The most tokens in a batch. A CPU gains nothing from more, and fewer seats are then empty.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 128, 2048
_MEASURED_AT_ONCE = 256


class TextEncoder(nn.Module):
    """A sentence-transformers or `transformers` model as a frozen encoder of texts or their token numbers.

    A text's features are the same bits whichever other texts come with it. Only texts of one length share a batch, so
    none is padded, and both the size of that batch and the text's place in it follow from the text alone.

    Args:
        model: A name on the Hugging Face Hub, a folder, a `SentenceTransformer` or a `transformers` model. The first
            three keep their own pooling. The last gives the mean of its last hidden states.
        tokenizer: For a `transformers` model. By default the one that was saved with it.

    Raises:
        UnlearningError: If the model or its tokenizer cannot be loaded.

    Example:
        >>> model = LinearProbe(TextEncoder("sentence-transformers/all-MiniLM-L6-v2"))  # doctest: +SKIP
    """

    def __init__(self, model: str | nn.Module, tokenizer: Any = None) -> None:
        super().__init__()
        self.model: Any = _load(model) if isinstance(model, str) else model
        if not is_text_model(self.model):
            raise UnlearningError(
                f"A {type(model).__name__} is no text model of sentence-transformers or `transformers`. "
                "Pass one, or its name. Any other module serves as an encoder as it is."
            )
        self.has_pooling = _is_a(self.model, "sentence_transformers", "SentenceTransformer")
        self.tokenizer: Any = self.model.tokenizer if self.has_pooling else tokenizer or _load_tokenizer(self.model)
        if _knows_no_word(self.tokenizer):
            raise UnlearningError(
                "The tokenizer knows no word, so texts could not be told apart. Save the model's own beside it, or "
                "pass that, as TextEncoder(model, tokenizer)."
            )

    @staticmethod
    def prepare(inputs: Any) -> Alone:
        """One example's text or token numbers."""
        if isinstance(inputs, str):
            return Alone(inputs)
        if not may_be_tokens(inputs):
            raise UnlearningError(
                f"An input is a {type(inputs).__name__}, and a TextEncoder takes a string or a list of token numbers. "
                "Set `input_key` to the column that has them."
            )
        return Alone(tuple(inputs.tolist()))

    def forward(self, inputs: str | Sequence[Any] | Tensor | Mapping[str, Any]) -> Tensor:
        """(n, d) features of strings, of sequences of token numbers, or of a tokenizer's output."""
        rows = [inputs] if isinstance(inputs, str) else inputs["input_ids"] if isinstance(inputs, Mapping) else inputs
        if isinstance(inputs, Mapping) and "attention_mask" in inputs:
            pairs = zip(rows, inputs["attention_mask"], strict=True)
            texts = [self._text(torch.as_tensor(row)[torch.as_tensor(mask).bool()], False) for row, mask in pairs]
        else:
            texts = [self._text(row.values if isinstance(row, Alone) else row, True) for row in rows]
        if not texts:
            raise UnlearningError("The encoder was given no text. Pass at least one.")
        device = next(self.model.parameters()).device
        features: dict[Text, Tensor] = {}
        for length, group in self._by_length(list(dict.fromkeys(texts))).items():
            seats = max((_CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS) // max(length, 8), 1)
            for places in seating(id_hashes([str(text) for text in group]), seats).tolist():
                # An empty seat is -1, and so gets a copy of the group's last text.
                block = self._features([group[place] for place in places], device)
                features |= {group[place]: row for place, row in zip(places, block, strict=True) if place >= 0}
        return torch.stack([features[text] for text in texts])

    @cached_property
    def _ends_with_padding(self) -> bool:
        """Whether the tokenizer closes each text with the very token that it pads with."""
        return bool(self.tokenizer("")["input_ids"][-1:] == [self.tokenizer.pad_token_id])

    def _text(self, row: Any, may_be_padded: bool) -> Text:
        if isinstance(row, str):
            return row
        padding, tokens = self.tokenizer.pad_token_id, tuple(torch.as_tensor(row).tolist())
        if may_be_padded and padding in tokens:
            tokens = tuple(token for token in tokens if token != padding) + (padding,) * self._ends_with_padding
        tokens = tokens or (padding or 0,)
        if not 0 <= min(tokens) <= max(tokens) < len(self.tokenizer):
            raise UnlearningError(
                f"The token numbers run from {min(tokens)} to {max(tokens)}, and the encoder knows "
                f"{len(self.tokenizer):,} tokens. Use an encoder with their tokenizer, or give it the text."
            )
        return tokens[: self._longest]

    @property
    def _longest(self) -> int:
        if self.has_pooling:
            return int(self.model.max_seq_length)
        positions = getattr(self.model.config, "max_position_embeddings", 512)
        table = getattr(getattr(self.model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(table, "padding_idx", None)) is not None:
            # RoBERTa and its kin number the positions from after that of the padding.
            positions -= padding + 1
        return int(min(self.tokenizer.model_max_length, positions))

    def _by_length(self, texts: list[Text]) -> dict[int, list[Text]]:
        if len({isinstance(text, str) for text in texts}) > 1:
            raise UnlearningError("Some inputs are strings and some token numbers. Use one kind.")
        groups: dict[int, list[Text]] = defaultdict(list)
        for start in range(0, len(texts), _MEASURED_AT_ONCE):
            part = texts[start : start + _MEASURED_AT_ONCE]
            for text, length in zip(part, self._lengths(part), strict=True):
                groups[length].append(text)
        return groups

    def _lengths(self, texts: list[Text]) -> list[int]:
        if isinstance(texts[0], str) and self.has_pooling:
            # A model of static word vectors has no mask, and pads nothing.
            mask = self._tokenized(texts).get("attention_mask")
            return [0] * len(texts) if mask is None else mask.sum(1).tolist()
        return [len(tokens) for tokens in self._numbers(texts)]

    def _numbers(self, texts: list[Text]) -> list[Any]:
        if not isinstance(texts[0], str):
            return texts
        rows = self.tokenizer(texts, truncation=True, max_length=self._longest)["input_ids"]
        # Some tokenizers give an empty text no token at all.
        return [row or [self.tokenizer.eos_token_id or 0] for row in rows]

    def _tokenized(self, texts: list[Text]) -> dict[str, Any]:
        if isinstance(texts[0], str) and self.has_pooling:
            return dict(self.model.preprocess(texts, prompt=self.model.prompts.get(self.model.default_prompt_name)))
        numbers = torch.tensor(self._numbers(texts))
        return {"input_ids": numbers, "attention_mask": torch.ones_like(numbers)}

    def _features(self, texts: list[Text], device: torch.device) -> Tensor:
        batch = {name: v.to(device) if isinstance(v, Tensor) else v for name, v in self._tokenized(texts).items()}
        if self.has_pooling:
            pooled: Tensor = self.model(batch)["sentence_embedding"][:, : self.model.truncate_dim]
            return pooled
        body = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model.base_model
        return torch.mean(body(**batch)[0].float(), 1)


def is_text_model(thing: Any) -> bool:
    if _is_a(thing, "transformers", "PreTrainedModel"):
        return bool(thing.main_input_name == "input_ids")
    return _is_a(thing, "sentence_transformers", "SentenceTransformer")


def as_encoder(encoder: Any) -> Any:
    """An encoder as it is, or a Hugging Face text model in a `TextEncoder`."""
    return TextEncoder(encoder) if is_text_model(encoder) else encoder


def _is_a(thing: Any, package: str, name: str) -> bool:
    """Whether a thing is of a package's class, without importing anything for a thing that cannot be."""
    is_candidate = any(kind.__module__.startswith(f"{package}.") for kind in type(thing).__mro__)
    return is_candidate and isinstance(thing, getattr(sys.modules[package], name))


def _load(name: str) -> nn.Module:
    try:
        model: nn.Module = require("sentence_transformers", "text").SentenceTransformer(name, device="cpu")
    except (OSError, ValueError) as error:
        raise UnlearningError(f"Cannot load the encoder {name!r}: {error}") from error
    return model


def _knows_no_word(tokenizer: Any) -> bool:
    """Whether a tokenizer is the one that transformers makes up for a model that was saved without its own."""
    special = set(getattr(tokenizer, "all_special_ids", ()))
    return bool(special) and len(tokenizer) <= len(special)


def _load_tokenizer(model: Any) -> Any:
    remedy = "Pass it, as TextEncoder(model, tokenizer)."
    if not model.name_or_path:
        raise UnlearningError(
            f"The {type(model).__name__} was not loaded by name, so its tokenizer is unknown. {remedy}"
        )
    try:
        return require("transformers", "text").AutoTokenizer.from_pretrained(model.name_or_path)
    except (OSError, ValueError) as error:
        raise UnlearningError(f"Cannot load the tokenizer of {model.name_or_path!r}: {error}\n{remedy}") from error
