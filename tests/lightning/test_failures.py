"""A refusal has changed nothing, a failure after the first change is pending, and neither passes for success."""

import logging
import signal
import threading
from pathlib import Path

import pytest

from tests import helpers as h
from tests.lightning import kit
from torch_unlearn import PendingError, UnlearningError, reselect_checkpoint, unlearn_checkpoint, verify_checkpoint
from torch_unlearn.checkpoint.status import status
from torch_unlearn.cli.main import main

BUILD = kit.builder(callbacks=lambda: [kit.AtStep()])
SIGNALS = [signal.SIGTERM, signal.SIGINT]


def is_pending():
    return any(request["done"] is None for dataset in status("run") for request in dataset["requests"])


@pytest.fixture
def send_in_training(monkeypatch):
    def send(number):
        monkeypatch.setattr(kit.AtStep, "action", number and (lambda trainer: signal.raise_signal(number)))

    # A job in the background of a shell starts with Ctrl-C ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield send
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("number", SIGNALS)
def test_a_stopped_live_request_is_pending_and_can_be_finished(number, send_in_training):
    _, model, data = kit.train(BUILD)
    core, handlers = data.queried_ids, [signal.getsignal(each) for each in SIGNALS]
    send_in_training(number)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as stop:
        data.unlearn(core[0])
    assert getattr(stop.value, "code", 143) == 143 and is_pending()
    assert handlers == [signal.getsignal(each) for each in SIGNALS]
    with pytest.raises(UnlearningError, match="pending"):
        model(h.blobs()[0])
    send_in_training(None)
    assert data.unlearn([]).done and not is_pending() and h.same(model, kit.fresh(core[1:]))


@pytest.mark.parametrize("number", SIGNALS)
def test_a_stopped_command_exits_with_the_signals_code(number, send_in_training):
    core = kit.train(BUILD)[2].queried_ids
    Path("again.py").write_text(
        "from tests.lightning import kit\nbuild = kit.builder(callbacks=lambda: [kit.AtStep()])\n"
    )
    run, before = [kit.PATH, "--build", "again.py:build"], Path(kit.PATH).read_bytes()
    send_in_training(number)
    assert main(["verify", *run]) == 128 + number and not is_pending()
    assert main(["forget", *run, "--indices", str(core[0])]) == 128 + number and is_pending()
    assert Path(kit.PATH).read_bytes() == before
    send_in_training(None)
    assert main(["forget", *run]) == 0 and h.same(h.weights(kit.PATH), kit.fresh(core[1:]))


def test_a_changed_core_example_leaves_the_request_pending_and_the_live_objects_as_they_were():
    built = _, model, data = kit.train(kit.builder(rows=(rows := h.vectors())))
    core, before = data.queried_ids, h.copy_state(model)
    rows.tensors[0][core[1]] += 1
    with pytest.raises(PendingError, match=f"changed: {core[1]}"):
        unlearn_checkpoint(kit.PATH, core[0], lambda: built)
    assert h.same(before, model) and h.same(before, h.weights(kit.PATH)) and data.queried_ids == core
    with pytest.raises(UnlearningError, match="erased example"):
        model(rows.tensors[0])
    rows.tensors[0].copy_(h.blobs()[0])
    assert data.unlearn([]).done
    assert h.same(model, kit.fresh(core[1:]))


def test_a_refused_reselection_changes_nothing():
    _, model, data = kit.train(kit.builder())
    core, before = data.queried_ids, (h.copy_state(model), h.contents())
    broken = h.vectors(150)
    broken.tensors[0][140] = float("nan")
    with pytest.raises(UnlearningError, match="140") as refusal:
        data.reselect(broken)
    assert not isinstance(refusal.value, PendingError) and len(data.train_dataset) == 120
    assert h.same(before[0], model) and before[1] == h.contents() and data.queried_ids == core


@pytest.mark.parametrize("way", ["live", "file"])
def test_a_failed_reselection_is_pending_until_it_is_repeated(way, monkeypatch):
    build = kit.builder()
    _, _, data = kit.train(build)
    data.unlearn(erased := data.queried_ids[:3])
    reselect = data.reselect if way == "live" else lambda: reselect_checkpoint(kit.PATH, build)
    before = Path(kit.PATH).read_bytes()
    monkeypatch.setattr(h.Net, "fail_at", 2)
    with pytest.raises(PendingError, match="reselect again"):
        reselect()
    assert is_pending() and Path(kit.PATH).read_bytes() == before
    monkeypatch.setattr(h.Net, "fail_at", None)
    reselect()
    assert not is_pending() and h.same(h.weights(kit.PATH), kit.fresh([i for i in range(120) if i not in erased]))


def test_an_erasure_from_elsewhere_stops_a_fit_at_its_next_epoch(monkeypatch):
    core = h.saved()[2].queried_ids
    trainer, model, data = BUILD()
    monkeypatch.setattr(kit.AtStep, "action", lambda trainer: unlearn_checkpoint(kit.PATH, core[0]))
    with pytest.raises(UnlearningError, match="erased"):
        trainer.fit(model, data)
    assert trainer.global_step == 3
    with pytest.raises(UnlearningError, match="erased"):
        model(h.blobs()[0])
    monkeypatch.setattr(kit.AtStep, "action", None)
    assert data.unlearn([]).done and h.same(model, kit.fresh(core[1:]))


def test_a_verification_can_say_no_and_changes_no_file():
    kit.train(kit.builder())
    before = h.contents()
    assert not verify_checkpoint(kit.PATH, kit.builder(train_transform=lambda inputs: inputs * 2))
    assert before == h.contents()


def test_a_wait_for_the_lock_is_announced(caplog, monkeypatch):
    monkeypatch.setattr("torch_unlearn.ledger.database._QUIET_TRIES", 0)
    _, _, data = h.fit()
    is_held, is_named = threading.Event(), threading.Event()

    def hold():
        with data.found_ledger.lock():
            is_held.set()
            is_named.wait(30)

    listener = logging.Handler()
    listener.emit = lambda record: is_named.set()
    logging.getLogger("torch_unlearn").addHandler(listener)
    (holder := threading.Thread(target=hold)).start()
    is_held.wait(30)
    receipt = data.unlearn(data.queried_ids[0])
    holder.join()
    logging.getLogger("torch_unlearn").removeHandler(listener)
    assert receipt.done and "Waiting for" in caplog.text
