# torch-unlearn fit --config configs/cifar10.yaml
# A probe with a non-linear head on ResNet-18 at 64 pixels. `root` may also hold image folders named train and test.
model:
  class_path: torch_unlearn.LinearProbe
  init_args:
    encoder:
      class_path: torch_unlearn.PretrainedEncoder
      init_args: {name: timm/resnet18.a1_in1k, size: 64}
    head:
      class_path: torch_unlearn.RandomFeatures
data:
  train_dataset:
    class_path: torch_unlearn.vision_dataset
    init_args: {name: CIFAR10, root: datasets, train: true}
  test_dataset:
    class_path: torch_unlearn.vision_dataset
    init_args: {name: CIFAR10, root: datasets, train: false}
trainer:
  default_root_dir: runs/cifar10
  max_epochs: 1
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        sampler:
          class_path: torch_unlearn.GeneralBBQ
