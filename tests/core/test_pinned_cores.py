"""The ids that each sampler selects on a fixed input. A change here would change users' cores."""

import numpy as np
import pytest

from torch_unlearn import BBQ, CoreSetClassifier, GeneralBBQ, KernelRidge, Uniform

SAMPLERS = {
    "general": GeneralBBQ(20),
    "general, seed 3": GeneralBBQ(0.05, 3),
    "general, kernel": GeneralBBQ(20, oracle=KernelRidge()),
    "uniform": Uniform(20),
    "bbq": BBQ(0.2),
}
PINNED = {
    ("general", False): "11 28 36 42 53 80 108 130 135 140 159 173 175 187 206 213 214 217 235 252",
    ("general", True): "1 28 68 69 71 74 82 83 137 162 170 181 198 226 230 248 260 262 278 294",
    ("general, seed 3", False): "7 47 66 70 82 104 119 155 157 238 240 245 256 267 296",
    ("general, seed 3", True): "13 17 21 28 50 84 93 113 134 154 179 228 286 291 298",
    ("general, kernel", False): "53 55 70 117 130 141 145 148 159 173 175 176 187 208 211 213 253 261 275 294",
    ("general, kernel", True): "5 35 48 64 68 69 71 79 80 87 92 113 118 181 198 211 216 262 297 299",
    ("uniform", False): "9 12 28 40 53 78 91 118 130 136 159 161 173 187 211 213 217 237 246 290",
    ("uniform", True): "34 44 68 69 71 115 130 172 181 182 185 187 198 210 227 237 256 262 266 298",
    ("bbq", False): "0 1 2 3 4 5 6 7 8 9 10 11 13 14 16 17 30 53 55 64 197",
    ("bbq", True): "0 1 10 11 55 100 101 102 103 104 105 106 107 108 109 111 114 116 117 122 149 150",
}


def select(name, text_ids):
    # The legacy generator's stream is frozen across NumPy versions.
    labels = np.arange(300) % 3
    features = np.random.RandomState(0).randn(300, 6) + 2 * np.eye(6)[labels]
    ids = [f"row{number}" for number in range(300)] if text_ids else None
    core = CoreSetClassifier(SAMPLERS[name]).fit(features, labels, ids).queried_ids
    return sorted(int(str(id_).removeprefix("row")) for id_ in core)


@pytest.mark.parametrize("text_ids", [False, True])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_selects_the_pinned_core(name, text_ids):
    assert select(name, text_ids) == [int(number) for number in PINNED[name, text_ids].split()]
