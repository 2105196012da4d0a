"""Train on a core of Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017), erase two images, and check the result.

python recipes/fashion_mnist.py [--root FOLDER] [--encoder timm/resnet18.a1_in1k]
"""

import argparse

from torch_unlearn import GeneralBBQ, PretrainedEncoder, UnlearningError, vision_dataset
from torch_unlearn.cli.demo import quiet_lightning, walk_through

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--root", default="datasets", help="a folder of IDX files, or where torchvision downloads to")
parser.add_argument("--encoder", help="a timm/ or torchvision/ name (default: the built-in encoder)")
parser.add_argument("--budget", type=float, help="the core's share of the data (default: it sizes itself)")
options = parser.parse_args()

quiet_lightning()
try:
    train, test = (vision_dataset("FashionMNIST", options.root, train=split) for split in (True, False))
    encoder = PretrainedEncoder(options.encoder, size=64) if options.encoder else None
    # The dataset names no owners, so each image is its own.
    report = walk_through(train, test, list(range(len(train))), GeneralBBQ(options.budget), encoder)
except UnlearningError as error:
    raise SystemExit(error) from None
print(report)
raise SystemExit(not report.identical)
