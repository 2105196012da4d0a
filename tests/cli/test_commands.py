from pathlib import Path

from tests import helpers as h

CKPT = "run/model.ckpt"


def test_the_demo(run):
    report = run("demo", "--json")
    assert report["identical"] and report["accuracy"] > max(0.95, report["accuracy_uniform"])


def test_help_needs_no_torch_and_forgetting_from_a_probe_no_lightning():
    _, model, data = h.saved()
    index = data.queried_indices[0]
    script = f"""
import contextlib, sys
from torch_unlearn.cli.main import main
with contextlib.suppress(SystemExit):
    main(["--help"])
assert "torch" not in sys.modules
assert main(["forget", "{CKPT}", "--indices", "{index}"]) == main(["verify", "{CKPT}"]) == 0
assert "lightning" not in sys.modules and "torchvision" not in sys.modules
"""
    h.python("-c", script)
    model.head.unlearn(index)
    assert h.same(h.weights(CKPT), model)


def test_a_request_from_file_to_readmission(run):
    _, _, data = h.saved(ids=h.names())
    inside, before = data.queried_ids[0], h.contents("run")
    Path("request.csv").write_bytes(f"\ufeffRequests\r\nID;when\r\n{inside} ;May\r\n\r\ntypo;June\r\n".encode())
    assert "Dry run" in run("forget", CKPT, "--file", "request.csv", "--dry-run") and h.contents("run") == before
    receipt = run("forget", CKPT, "--file", "request.csv", "--json")
    assert (receipt["removed"], receipt["unverified"], receipt["done"]) == ([inside], ["typo"], True)
    assert receipt["capacity"]["left"] == 23 / 24 and "23 of 24" in run("status", CKPT)
    assert "Verified" in run("verify", CKPT) and "Wrote" in run("export", CKPT, "model.safetensors")
    run("readmit", CKPT, "--ids", inside)
    assert [entry["action"] for entry in run("status", "run", "--json")[0]["requests"]] == ["forget", "readmit"]
    assert inside in h.fit(ids=h.names())[2].queried_ids


def test_a_title_is_skipped_aloud_and_never_if_it_is_in_the_core(run):
    h.saved(ids=h.names(), subjects=["Mary Ann"] * 120)
    Path("list.txt").write_text("March requests\nimg_0001.jpg\n")
    assert "Skipped as the title" in run("forget", CKPT, "--file", "list.txt")
    Path("list.txt").write_text("mary ann\nimg_0002.jpg\n")
    assert "is in the core" in run("forget", CKPT, "--file", "list.txt", code=2)


def test_names_with_commas_and_spaces(run):
    h.saved(subjects=["Müller, Eva", "Bo Lee"] * 60)
    Path("list.csv").write_text("subject\nBo Lee\n")
    assert "--file" in run("forget", CKPT, "--subjects", "list.csv", code=2)
    assert "in quotes" in run("forget", CKPT, "--subjects", "Bo", "Lee", code=2)
    assert "spaces" in run("forget", CKPT, "--subjects", "Bo,Cy", code=2)
    assert run("forget", CKPT, "--subjects", "Müller, Eva", "--json")["removed"]


def test_a_refusal_from_inside_a_config_stands_alone(run):
    config = h.REPO / "configs/image_folder.yaml"
    options = f"--data.train_dataset.root={h.photos('photos')}", "--model.encoder.name=resnet18"
    message = run("fit", "--config", config, *options, code=2)
    assert "cannot be used: The encoder name 'resnet18'" in message and "Union" not in message


def test_mistakes_are_refused_without_a_traceback(run):
    h.saved()
    for arguments, cause in [
        (["forget", "none.ckpt"], "no file"),
        (["forget", CKPT, "--indices", "1,2"], "spaces"),
        (["forget", CKPT, "--indices", "-1"], "negative"),
        (["forget", CKPT, "--ids", "500"], "past the dataset"),
        (["forget", CKPT, "--subjects", "ann"], "no `subjects`"),
        (["forget", CKPT, "--file", "none.csv"], "Cannot read"),
        (["forget", CKPT, "--config", "none.yaml"], "no config"),
        (["verify", CKPT, "--build", "none.py:build"], "not such a file"),
        (["readmit", CKPT, "--indices", "3"], "no erasure"),
        (["export", CKPT, CKPT], "safetensors"),
        (["status", "tmp"], "no ledger"),
    ]:
        assert cause in run(*arguments, code=2)
    assert run("forget", "none.ckpt", "--json", code=2)["status"] == "refused"


def test_pending_has_its_own_exit_code_and_build_finishes_it(run):
    index = h.saved(h.Net(), "run/network.ckpt")[2].queried_indices[0]
    h.saved()
    assert "PENDING" in run("forget", CKPT, "--indices", index, code=3) and "stale" in run("status", "run", code=3)
    Path("job.py").write_text(
        "from tests.helpers import *\n"
        "def build(): return trainer(), Net(), UnlearningDataModule(vectors(), batch_size=8)\n"
    )
    run("forget", "run/network.ckpt", "--build", "job.py:build")
    assert "0 pending" in run("status", "run") and run("verify", "run/network.ckpt", "--build", "job.py:build")
