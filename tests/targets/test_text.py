"""Texts, token numbers and other sequences."""

import datasets
import pytest
import torch
from sentence_transformers import SentenceTransformer
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from transformers import (
    AutoModel,
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    RobertaConfig,
    RobertaModel,
)

from tests import helpers as h
from tests.targets import kit
from torch_unlearn import (
    CoreSetClassifier,
    GeneralBBQ,
    LinearProbe,
    TextEncoder,
    Uniform,
    UnlearningError,
    unlearn_checkpoint,
    verify_checkpoint,
)
from torch_unlearn.core import fixed
from torch_unlearn.data.preparation import token_features

ROWS = kit.texts()
TEXTS = [text for text, _ in ROWS]


@pytest.mark.parametrize("load", [str, SentenceTransformer, AutoModel.from_pretrained], ids=["name", "object", "plain"])
@torch.no_grad()
def test_features_are_the_model_s_own_in_any_company(load, tiny_bert):
    encoder, texts = TextEncoder(load(tiny_bert)).eval(), [*TEXTS, "", "card " * 200]
    features = encoder(texts)
    assert torch.allclose(features, SentenceTransformer(tiny_bert).encode(texts, convert_to_tensor=True), atol=1e-5)
    assert torch.equal(torch.cat([encoder(text) for text in texts[::4]]), features[::4])
    assert torch.equal(encoder(texts[::-1]), features.flip(0))
    assert torch.allclose(encoder(encoder.tokenizer(TEXTS, padding=True)), features[:-2], atol=1e-5)


def test_a_model_that_was_saved_without_its_tokenizer_is_refused(tiny_bert):
    AutoModel.from_pretrained(tiny_bert).save_pretrained("bare")
    with pytest.raises(UnlearningError, match="tokenizer"):
        TextEncoder(AutoModel.from_pretrained("bare"))


@torch.no_grad()
def test_an_end_token_that_also_pads_is_kept(tiny_bert):
    tokenizer = AutoTokenizer.from_pretrained(tiny_bert, pad_token="[SEP]")
    encoder, texts = TextEncoder(AutoModel.from_pretrained(tiny_bert), tokenizer).eval(), ["card", *TEXTS[:3]]
    padded = tokenizer(texts, padding=True)
    for given in (padded, padded["input_ids"]):
        assert torch.allclose(encoder(given), encoder(texts), atol=1e-5)


@torch.no_grad()
def test_a_long_text_is_cut_to_what_roberta_can_read(tiny_bert):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = RobertaModel(RobertaConfig(vocab_size=17, max_position_embeddings=34, **sizes)).eval()
    encoder = TextEncoder(model, AutoTokenizer.from_pretrained(tiny_bert))
    assert torch.equal(encoder("card " * 200), encoder("card " * 30))
    assert not torch.equal(encoder("card " * 200), encoder("card " * 29))


def test_what_a_text_encoder_cannot_take_is_refused(tiny_bert):
    with pytest.raises(UnlearningError, match="knows 17 tokens"):
        TextEncoder(tiny_bert)([[2, 900, 3]])
    with pytest.raises(UnlearningError, match="takes a string or a list of token numbers"):
        kit.fit(LinearProbe(TextEncoder(tiny_bert)), h.vectors(), Uniform())
    with pytest.raises(UnlearningError, match="tokenizer is unknown"):
        model = AutoModel.from_pretrained(tiny_bert)
        model.name_or_path = ""
        LinearProbe(model)


def test_a_probe_on_a_sentence_model_forgets_without_it(tiny_bert):
    def fit(root, ids):
        model, rows = LinearProbe(SentenceTransformer(tiny_bert)), [ROWS[id_] for id_ in ids]
        return kit.fit(model, rows, GeneralBBQ(20), root, ids=list(ids), test_dataset=kit.texts(30, 1))

    trainer, model, data = fit("run", range(60))
    core = data.queried_ids
    assert trainer.test(model, data, verbose=False)[0]["test_acc"] > 0.9
    assert h.same(model, fit("unused", sorted({*core, *range(0, 60, 3)}))[1])
    trainer.save_checkpoint("run/model.ckpt")
    assert unlearn_checkpoint("run/model.ckpt", ids=core[:3]).done and verify_checkpoint("run/model.ckpt")
    assert h.same(LinearProbe.load_from_checkpoint("run/model.ckpt", encoder=model.encoder), fit("fresh", core[3:])[1])


@pytest.mark.parametrize("selects", ["built in", "transformer"])
def test_a_transformer_is_fine_tuned_with_a_padding_collator(selects, tiny_bert):
    tokenizer = AutoTokenizer.from_pretrained(tiny_bert)
    rows = datasets.Dataset.from_list([{**tokenizer(text), "label": label} for text, label in ROWS])

    def fit(root, ids):
        network = AutoModelForSequenceClassification.from_pretrained(tiny_bert, num_labels=3).train()
        select = {"encoder": None if selects == "built in" else AutoModel.from_pretrained(tiny_bert)}
        options = {"ids": list(ids), "collate_fn": DataCollatorWithPadding(tokenizer), "batch_size": 8}
        model = kit.Learner(network, lambda layer, batch: layer(**batch).loss)
        return kit.fit(model, rows.select(ids), GeneralBBQ(20), root, select, **options)

    _, model, data = fit("run", range(60))
    before = h.copy_state(model)
    assert data.unlearn(ids=data.queried_ids[:2]).retrained and not h.same(model, before)
    assert h.same(model, fit("fresh", data.queried_ids)[1])


def pad(rows):
    return pad_sequence([torch.as_tensor(x) for x, _ in rows], True), torch.tensor([y for _, y in rows])


TOKENS = [(torch.tensor([1 + kit.WORDS.index(word) for word in text.split()]), label) for text, label in ROWS]


def test_token_numbers_are_never_features():
    hashed = torch.stack([token_features(tokens) for tokens, _ in TOKENS])
    wanted = CoreSetClassifier(GeneralBBQ(20)).fit(hashed, [label for _, label in TOKENS])
    network = kit.Learner(nn.EmbeddingBag(13, 3, padding_idx=0), lambda layer, b: cross_entropy(layer(b[0]), b[1]))
    assert kit.fit(network, TOKENS, GeneralBBQ(20), collate_fn=pad)[2].queried_ids == wanted.queried_ids
    rows = [{"input_ids": tokens.tolist(), "label": label} for tokens, label in TOKENS]
    assert h.same(kit.fit(LinearProbe(), rows, GeneralBBQ(20), "probe")[1].head, wanted)
    # Neighbouring numbers are no more alike than any others.
    assert token_features(torch.tensor([100, 200])) @ token_features(torch.tensor([101, 201])) == 0


def width_and_sum(batch):
    """Features that show any padding."""
    if isinstance(batch[0], str):
        batch = pad_sequence([torch.tensor(list(text.encode())) for text in batch], True)
    return torch.stack((torch.full((len(batch),), batch.shape[1]), batch.flatten(1).sum(1)), 1).float()


@pytest.mark.parametrize("kind", ["texts", "tokens", "signals"])
def test_an_encoder_of_one_s_own_sees_no_padding(kind):
    signals = [(tokens[:, None].float().repeat(1, 2), label) for tokens, label in TOKENS]
    rows = {"texts": ROWS, "tokens": TOKENS, "signals": signals}[kind]
    options = {"collate_fn": pad if kind == "signals" else None, "test_dataset": rows}
    trainer, model, data = kit.fit(LinearProbe(width_and_sum), rows, Uniform(1.0), **options)
    alone = torch.cat([width_and_sum([x] if kind == "texts" else x[None]) for x, _ in rows])
    assert torch.equal(model.head.core.rows, fixed.quantize(alone))
    assert torch.equal(torch.cat(trainer.predict(model, data)), model.head.predict_proba(alone))


@pytest.mark.parametrize("precision", ["32", "bf16"])
@pytest.mark.parametrize("load", [str, AutoModel.from_pretrained], ids=["name", "plain"])
@torch.no_grad()
def test_a_probe_reads_several_layers_in_any_company(load, precision, tiny_bert):
    several = TextEncoder(load(tiny_bert), precision=precision).eval()
    last = TextEncoder(load(tiny_bert), layers="last", precision="32").eval()
    features = several.features(TEXTS)
    assert features.shape[1] == 3 * 32 and torch.equal(features[::3], several.features(TEXTS[::3]))
    assert torch.equal(several(TEXTS), last.features(TEXTS))
