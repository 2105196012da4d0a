import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from tests import helpers as h
from torch_unlearn import (
    ImageClassifier,
    ImageFolder,
    LinearProbe,
    PendingError,
    RandomFeatures,
    UnlearningDataModule,
    UnlearningError,
    core_examples,
    export_checkpoint,
    export_status,
    unlearn_checkpoint,
)
from torch_unlearn.cli.main import main
from torch_unlearn.core.fixed import quantize

CKPT, LEDGER = "run/model.ckpt", "run/unlearning.sqlite"
INPUTS = h.blobs(7, seed=5)[0]
SERVER = """
import json, sys
import numpy as np, onnxruntime
from torch_unlearn.cli.main import main
answers = {}
for name in sys.argv[1:]:
    session, images = onnxruntime.InferenceSession(name), np.load("images.npy")
    answers[name] = {
        "scores": [session.run(None, {"inputs": batch})[0].tolist() for batch in (images, images[:1])],
        "classes": json.loads(session.get_modelmeta().custom_metadata_map["torch_unlearn"])["classes"],
        "code": main(["status", name]),
    }
assert "torch" not in sys.modules and "onnx" not in sys.modules
print(json.dumps(answers))
"""


def builder(make_model, dataset=h.vectors, **options):
    def build():
        Path("run").mkdir(exist_ok=True)
        return h.trainer(budget=12), make_model(), UnlearningDataModule(dataset(), ledger=LEDGER, **options)

    return build


def fitted(build):
    trainer, model, data = build()
    trainer.fit(model, data)
    trainer.save_checkpoint(CKPT)
    return model, data


def probe(**options):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return LinearProbe(nn.Sequential(nn.Linear(8, 6), nn.Dropout(), nn.Tanh()), 3, **options)


def agrees(path, model, inputs=INPUTS):
    if str(path).endswith(".pt2"):
        served = torch.export.load(path).module()(inputs)
    else:
        session = onnxruntime.InferenceSession(path)
        served = torch.from_numpy(session.run(None, {session.get_inputs()[0].name: inputs.numpy()})[0])
    return bool((served - model.eval()(inputs)).abs().max() < 1e-4)


def test_onnx_agrees_without_torch_before_and_after_a_request():
    h.photos("pets")
    build = builder(LinearProbe, lambda: ImageFolder("pets"))
    model, data = fitted(build)
    images = torch.rand(5, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    np.save("images.npy", images.numpy())
    export_checkpoint(CKPT, "run/model.onnx", build)
    scores = {"run/before.onnx": model(images)}
    before = Path("run/model.onnx").read_bytes()

    receipt = data.unlearn(ids=[id_ for id_ in data.queried_ids if "cat" in id_])
    assert receipt.done and str(Path("run/model.onnx").resolve()) in receipt.replaced
    scores["run/model.onnx"] = model(images)
    Path("run/before.onnx").write_bytes(before)
    answers = json.loads(h.python("-c", SERVER, *scores).stdout.splitlines()[-1])
    for name, expected in scores.items():
        whole, first = map(torch.tensor, answers[name]["scores"])
        assert (whole - expected).abs().max() < 1e-4 and (first - expected[:1]).abs().max() < 1e-4
    assert [(answer["classes"], answer["code"]) for answer in answers.values()] == [
        (["cat", "dog", "eel"], 3),
        ([None, "dog", "eel"], 0),
    ]
    onnx.checker.check_model("run/model.onnx")
    assert str(h.REPO).encode() not in before and str(Path.cwd()).encode() not in before


@pytest.mark.parametrize(
    ("make_model", "name"),
    [(h.Net, "model.onnx"), (h.Net, "model.pt2"), (lambda: probe(head=RandomFeatures(8)), "a.pt2")],
)
def test_a_request_with_build_updates_a_moved_graph_that_holds_no_example(make_model, name):
    build = builder(make_model, ids=h.names())
    model, data = fitted(build)
    rows = h.blobs()[0][data.queried_indices]
    export_checkpoint(CKPT, name, lambda: (model.trainer, model, data))
    content = Path(name).read_bytes()
    needles = [row.numpy().tobytes() for row in (*rows, *quantize(rows))] + [str(h.REPO).encode(), b"img_0"]
    assert agrees(name, model) and not any(needle in content for needle in needles)

    Path("run/served").mkdir()
    moved = Path(name).rename(Path("run/served", name))
    assert unlearn_checkpoint(CKPT, ids=data.queried_ids[:3], build=build).done
    updated = make_model()
    updated.load_state_dict(h.weights(CKPT))
    assert agrees(moved, updated) and agrees(moved, updated, INPUTS[:1]) and moved.read_bytes() != content


def test_without_the_code_a_request_stays_pending_and_says_how(capsys):
    build = builder(probe)
    model, data = fitted(build)
    with pytest.raises(UnlearningError, match="pass `build`"):
        export_checkpoint(CKPT, "run/model.pt2")
    old = export_checkpoint(CKPT, "run/model.pt2", build).read_bytes()
    receipt = unlearn_checkpoint(CKPT, data.queried_indices[0])
    assert not receipt.done and f"forget {Path(CKPT).resolve()} --config" in receipt.pending[0]
    assert main(["status", "run/model.pt2"]) == 3 and "torch-unlearn export" in capsys.readouterr().out

    # The code of another run says nothing of this one's.
    with pytest.warns(UserWarning, match="only the model's code"):
        h.fit(LinearProbe(None, 3), budget=12)[2].unlearn([])
    assert Path("run/model.pt2").read_bytes() == old
    assert data.unlearn([]).done and main(["status", "run"]) == 0
    assert agrees("run/model.pt2", model)

    Path("run/restored.bin").write_bytes(old)
    assert unlearn_checkpoint(CKPT, purge=True).deleted == [str(Path("run/restored.bin").resolve())]


def test_the_status_of_a_deployed_copy_is_its_own(tmp_path_factory, capsys):
    _, _, data = h.saved()
    export_checkpoint(CKPT, "run/model.safetensors")
    deployed = str(shutil.copy("run/model.safetensors", tmp_path_factory.mktemp("server") / "weights"))

    def status(*options):
        code = main(["status", deployed, "--json", *options])
        return code, json.loads(capsys.readouterr().out)["state"]

    h.fit(root="other")
    assert status() == status("--ledger", "other") == (3, "in doubt")
    data.unlearn(h.outside(data))
    assert status("--ledger", LEDGER) == (0, "current")
    data.reselect()
    assert status("--ledger", LEDGER) == (0, "outdated")
    before = h.contents("run")
    assert export_status(deployed, ledger=LEDGER)["may_be_served"] and h.contents("run") == before

    shutil.copy("run/model.safetensors", deployed)
    backup = Path(CKPT).read_bytes()
    data.unlearn(data.queried_indices[0])
    assert status("--ledger", LEDGER) == (3, "stale")
    assert "Replace it with" in export_status(deployed, ledger=LEDGER)["advice"]
    shutil.copy("run/model.safetensors", deployed)
    Path("run/backup.ckpt").write_bytes(backup)
    assert status("--ledger", LEDGER) == (0, "current") and main(["status", "run"]) == 3


def test_a_model_that_cannot_be_exported_changes_nothing():
    class Branching(h.Net):
        def forward(self, inputs):
            return self.layers(inputs if inputs.sum() > 0 else -inputs)

    fitted(builder(h.Net))
    with zipfile.ZipFile("theirs.pt2", "w") as archive:
        archive.writestr("archive/models/model.json", "{}")
    onnx.save(onnx.ModelProto(ir_version=10), "theirs.onnx")
    before = h.contents("run")
    for name, make_model, why in (
        ("run/a.pt2", Branching, "cannot be exported"),
        ("run/a.pt2", lambda: ImageClassifier(3), "differs from the one that the run started with"),
        ("theirs.pt2", h.Net, "not written by"),
        ("theirs.onnx", h.Net, "not written by"),
    ):
        with pytest.raises(UnlearningError, match=why):
            export_checkpoint(CKPT, name, builder(make_model))
    assert h.contents("run") == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_probe_traces_compiles_and_exports():
    _, model, data = h.fit(LinearProbe(None, 3), options={"enable_checkpointing": False})
    odd = torch.cat([INPUTS, INPUTS[:1] * 0, INPUTS[:1] * 1e30, INPUTS[:1] * 1e-30])
    # No one has asked for the weights yet, and the solve must stay out of the graph.
    program = torch.export.export(model, (INPUTS,), dynamic_shapes=({0: torch.export.Dim("batch")},))
    assert all(tensor.is_floating_point() for tensor in (*program.constants.values(), *program.state_dict.values()))
    torch.export.save(program, "own.pt2")
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for served in (torch.export.load("own.pt2").module(), torch.jit.trace(model, INPUTS), compiled):
        torch.testing.assert_close(served(odd), model(odd), atol=1e-4, rtol=0)
    model.trainer.save_checkpoint(CKPT)
    torch.testing.assert_close(
        torch.jit.trace(LinearProbe.load_from_checkpoint(CKPT), INPUTS)(odd), model(odd), atol=1e-4, rtol=0
    )
    before = model(odd)
    data.unlearn(data.queried_indices[:5])
    torch.testing.assert_close(compiled(odd), model(odd), atol=1e-4, rtol=0)
    assert not torch.allclose(before, model(odd), atol=1e-3)


def test_a_request_is_recorded_when_core_examples_are_gone(capsys):
    h.photos("pets")
    Path("job.py").write_text(
        "from tests import helpers as h\nfrom torch_unlearn import *\n\n"
        "def build():\n"
        f"    data = UnlearningDataModule(ImageFolder('pets'), ledger='{LEDGER}')\n"
        "    return h.trainer(budget=8, max_epochs=1), ImageClassifier(3), data\n"
    )
    run = ["--build", "job.py:build"]
    model, data = fitted(
        lambda: (
            h.trainer(budget=8, max_epochs=1),
            *builder(lambda: ImageClassifier(3), lambda: ImageFolder("pets"))()[1:],
        )
    )
    export_checkpoint(CKPT, "run/model.safetensors")
    asked, gone, *rest = core = data.queried_ids
    assert [example["id"] for example in core_examples(CKPT)] == core
    Path("pets", gone).unlink()

    with pytest.raises(PendingError, match=f"(?s)recorded.*missing: '{gone}'.*Restore them"):
        data.unlearn(ids=asked)
    for use in (
        lambda: model(torch.zeros(1, 3, 12, 12)),
        lambda: ImageClassifier.load_from_checkpoint(CKPT),
        lambda: export_checkpoint(CKPT, "new.safetensors"),
    ):
        with pytest.raises(UnlearningError, match="erased example"):
            use()
    assert main(["status", "run/model.safetensors"]) == main(["forget", CKPT, *run]) == 3

    capsys.readouterr()
    assert main(["core", CKPT]) == 0 and capsys.readouterr().out.split() == [gone, *rest]
    assert main(["core", CKPT, "--lost", *run]) == 0 and capsys.readouterr().out.split() == [gone]
    assert main(["forget", CKPT, "--ids", gone, *run]) == main(["status", "run"]) == 0


class Standardising(h.Net):
    mean = 0.0

    def setup(self, stage):
        data = self.trainer.datamodule
        self.mean = torch.stack([row[0] for row in data.train_dataset]).mean(0)
        self.loss = nn.CrossEntropyLoss(weight=1 / data.class_counts.clamp_min(1))

    def forward(self, inputs):
        return super().forward(inputs - self.mean)


class Adapted(h.Net):
    """Its checkpoints leave out a frozen base."""

    def __init__(self):
        super().__init__()
        self.base = nn.Linear(8, 8).requires_grad_(False)
        self.base.weight.copy_(torch.eye(8) + 0.1), self.base.bias.fill_(0.2)
        self.strict_loading = False

    def forward(self, inputs):
        return super().forward(self.base(inputs))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k: v for k, v in checkpoint["state_dict"].items() if not k.startswith("base.")}


@pytest.mark.parametrize("kind", [Standardising, Adapted])
def test_an_export_has_what_no_checkpoint_holds(kind):
    model, data = fitted(build := builder(kind))
    assert agrees(export_checkpoint(CKPT, "run/model.pt2", build), model.eval())
    assert data.unlearn(data.queried_indices[:3]).done and agrees("run/model.pt2", model.eval())
    assert agrees(export_checkpoint(CKPT, "run/again.pt2", build), model)


def test_a_build_with_several_ranks_exports_in_one_process():
    model, _ = fitted(build := builder(Standardising))
    export_checkpoint(CKPT, "run/model.pt2", lambda: (h.trainer(devices=2, strategy="ddp"), *build()[1:]))
    assert agrees("run/model.pt2", model.eval())


def test_the_export_of_a_compiled_model_has_the_trained_weights():
    model, _ = fitted(builder(h.Net))
    export_checkpoint(CKPT, "run/model.pt2", builder(lambda: torch.compile(h.Net(), backend="eager")))
    assert agrees("run/model.pt2", model.eval())


def test_an_export_holds_no_buffer_that_the_model_neither_saves_nor_reads():
    class Remembering(h.Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("shown", torch.zeros(8), persistent=False)

        def training_step(self, batch, batch_idx):
            self.shown.copy_(batch[0][0])
            return super().training_step(batch, batch_idx)

    model, data = fitted(build := builder(Remembering))
    path = export_checkpoint(CKPT, "run/model.pt2", build)
    assert data.unlearn(data.queried_indices[0]).done and agrees(path, model.eval())
    assert model.shown.any() and model.shown.numpy().tobytes() not in path.read_bytes()


def test_the_export_of_a_run_in_half_precision_is_written_again():
    def build():
        return h.trainer(budget=12, precision="bf16-true"), *builder(h.Net)()[1:]

    model, data = fitted(build)
    path = export_checkpoint(CKPT, "run/model.pt2", build)
    assert data.unlearn(data.queried_indices[0]).done and agrees(path, model.float().eval())
