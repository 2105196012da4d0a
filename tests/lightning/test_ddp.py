import torch

from tests import helpers as h
from tests.lightning import ranks


def test_two_ranks_agree_with_one_on_the_core_and_retrain_together():
    h.python(ranks.__file__, "forget")
    h.python(
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
        ranks.__file__,
        "fresh",
    )
    forgot, fresh = ([torch.load(f"{name}{rank}.pt") for rank in range(2)] for name in ("forget", "fresh"))
    by_person = ranks.people("people-alone", options={})[2].queried_ids
    for rank in range(2):
        assert forgot[rank]["core"] == h.fit(root=f"alone{rank}")[2].queried_ids and forgot[rank]["read"] < 60
        assert forgot[rank]["receipts"] == [False, True, True] and "negative" in forgot[rank]["refusal"]
        assert h.same(forgot[rank]["state"], fresh[rank]["state"])
        assert forgot[rank]["selected"] == by_person
        assert forgot[rank]["by person"] == [True, True]
        assert h.same(forgot[rank]["steered"], fresh[rank]["steered"])
    assert forgot[0]["best"] == fresh[0]["best"] and not h.holders(b"vera", "people")
    assert h.same(h.weights("run/checkpoints/last.ckpt"), fresh[0]["state"])
    assert h.same(fresh[0]["cnn"], fresh[1]["cnn"])
    for name in ranks.PROBES:
        _, probe, data = ranks.fit_probe(name, f"alone-{name}", {})
        assert len(data.queried_ids) < 1500
        data.unlearn(range(50))
        assert h.same(probe, fresh[0][name]) and h.same(probe, fresh[1][name])
