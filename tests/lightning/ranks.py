"""What each rank runs in the ddp tests."""

import sys

import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from tests import helpers as h
from tests.lightning.kit import OWNERS
from tests.lightning.variants import jitter
from torch_unlearn import BBQ, GeneralBBQ, ImageClassifier, LinearProbe, RandomFeatures, UnlearningError

DDP = {"strategy": "ddp", "devices": 2}
PROBES = {"bbq": (BBQ(0.4), None), "probe": (GeneralBBQ(200), None), "self-sized": (GeneralBBQ(), RandomFeatures(16))}


def fit_probe(name, root, options):
    sampler, head = PROBES[name]
    return h.fit(LinearProbe(None, 3, head), h.vectors(1500), root, options=options | {"sampler": sampler})


def network(root, rows, **options):
    more = {"train_transform": jitter, "val_dataset": h.vectors(12, 1), "callbacks": [ModelCheckpoint(save_last=True)]}
    return h.fit(h.Net(), rows, root, options=DDP, **more, **options)


def people(root, indices=range(120), validators=range(12), options=DDP):
    """A network whose core is selected by person, and whose validation steers."""
    names = {"ids": list(indices), "subjects": [OWNERS[index] for index in indices]}
    names["val_subjects"] = [("vera", "walt", "xena")[index // 4] for index in validators]
    rows, validation = [h.vectors()[i] for i in indices], [h.vectors(12, 1)[i] for i in validators]
    callbacks = [EarlyStopping("val_loss"), ModelCheckpoint(monitor="val_loss")]
    options = options | {"sampler": GeneralBBQ(24, subjects=8)}
    return h.fit(h.Net(), rows, root, callbacks=callbacks, options=options, val_dataset=validation, **names)


if __name__ == "__main__":
    found = {}
    if sys.argv[1] == "forget":
        rows = h.Watched(h.vectors())
        trainer, model, data = network("run", rows)
        found = {"core": data.queried_ids, "read": len(set(rows.reads) - set(data.queried_ids))}
        try:
            data.unlearn([-1])
        except UnlearningError as error:
            found["refusal"] = str(error)
        found["receipts"] = [
            data.unlearn(request).retrained for request in (h.outside(data), found["core"][:2], found["core"][2:7])
        ]
        steering, steered, owned = people("people")
        found["selected"] = owned.queried_ids
        found["by person"] = [owned.unlearn(subjects=name).retrained for name in (owned.queried_subjects[0], "vera")]
        found["survivors"] = owned.queried_ids
    else:
        steering, steered, _ = people("fresh-people", torch.load("forget0.pt")["survivors"], range(4, 12))
        core = torch.load("forget0.pt")["core"][7:]
        trainer, model, data = network("fresh", [h.vectors()[i] for i in core], ids=core)
        images = [(torch.full((3, 8, 8), i / 12), i % 3) for i in range(12)]
        found["cnn"] = h.fit(ImageClassifier(3), images, "cnn", options=DDP)[1].head.state_dict()
        for name in PROBES:
            _, probe, probe_data = fit_probe(name, name, DDP)
            probe_data.unlearn(range(50))
            found[name] = probe.state_dict()
    found |= {"steered": steered.state_dict(), "best": steering.checkpoint_callback.best_model_score}
    torch.save(found | {"state": model.state_dict()}, f"{sys.argv[1]}{trainer.global_rank}.pt")
