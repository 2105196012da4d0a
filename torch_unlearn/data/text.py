"""Hugging Face's text models as encoders."""

import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from torch_unlearn.core.ids import id_hashes
from torch_unlearn.core.pool import seating
from torch_unlearn.data.layers import SEVERAL, LayeredEncoder, joined
from torch_unlearn.data.preparation import Alone, may_be_tokens
from torch_unlearn.errors import UnlearningError, require

# A text, or its token numbers without padding.
Text = str | tuple[int, ...]

# The most tokens in a batch. A CPU gains nothing from more, and fewer seats are then empty.
_CPU_TOKENS, _ACCELERATOR_TOKENS = 128, 2048
_MEASURED_AT_ONCE = 256
# Beside its output, a model is read at these shares of its depth, by each feature's largest value in a text.
_DEPTHS = (0, 1 / 3, 2 / 3)
# Its output counts as much as three of those. With few examples a class, it is the only part that helps.
_OUTPUT_WEIGHT = 3.0


class TextEncoder(LayeredEncoder):
    """A sentence-transformers or `transformers` model as a frozen encoder of texts or their token numbers.

    A text's features are the same bits whichever other texts come with it. Only texts of one length share a batch, so
    none is padded, and both the size of that batch and the text's place in it follow from the text alone.

    Args:
        model: A name on the Hugging Face Hub, a folder, a `SentenceTransformer` or a `transformers` model. The first
            three keep their own pooling. The last gives the mean of its last hidden states.
        tokenizer: For a `transformers` model. By default the one that was saved with it.
        layers: What a probe or an oracle reads: "several" depths of the model, or its "last" layer alone.
        precision: "32", "bf16", or "auto" for bfloat16 on a device that has instructions for it.

    Raises:
        UnlearningError: If the model or its tokenizer cannot be loaded.

    Example:
        >>> model = LinearProbe(TextEncoder("sentence-transformers/all-MiniLM-L6-v2"))  # doctest: +SKIP
    """

    def __init__(
        self, model: str | nn.Module, tokenizer: Any = None, *, layers: str = SEVERAL, precision: str = "auto"
    ) -> None:
        super().__init__(layers, precision)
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
        return self._in_seats(inputs, self._output)

    def features(self, inputs: Any) -> Tensor:
        # A subclass that has a `forward` of its own is read by that.
        return self._in_seats(inputs, self._read) if type(self).forward is TextEncoder.forward else self.forward(inputs)

    def _in_seats(self, inputs: Any, read: Callable[[dict[str, Any]], Tensor]) -> Tensor:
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
                batch = self._tokenized([group[place] for place in places])
                block = read({name: v.to(device) if isinstance(v, Tensor) else v for name, v in batch.items()})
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

    def _output(self, batch: dict[str, Any]) -> Tensor:
        return self._pass(batch, False)[0]

    def _read(self, batch: dict[str, Any]) -> Tensor:
        with self.autocast(next(self.model.parameters()).device):
            output, states = self._pass(batch, self.layers == SEVERAL)
        if not states:
            return output.float()
        depths = sorted({round(share * (len(states) - 1)) for share in _DEPTHS})
        parts = [states[depth].float().amax(1) for depth in depths]
        return joined([*parts, output], [1.0] * len(parts) + [_OUTPUT_WEIGHT])

    def _pass(self, batch: dict[str, Any], with_states: bool) -> tuple[Tensor, Sequence[Tensor]]:
        """The output for a batch without padding and, if wanted and there are any, the hidden states of each layer."""
        if self.has_pooling:
            if with_states and (inner := self.model.transformers_model) is not None:
                # sentence-transformers passes them on only if the model's config asks for them.
                inner.config.output_hidden_states = True
            found = self.model(batch)
            states = found.get("all_layer_embeddings", ()) if with_states else ()
            return found["sentence_embedding"][:, : self.model.truncate_dim], states
        body = self.model.get_encoder() if self.model.config.is_encoder_decoder else self.model.base_model
        found = body(**batch, output_hidden_states=with_states)
        return torch.mean(found[0].float(), 1), found.hidden_states if with_states else ()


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
