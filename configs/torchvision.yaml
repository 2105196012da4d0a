# torch-unlearn fit --config configs/torchvision.yaml --data.train_dataset.name=KMNIST --data.test_dataset.name=KMNIST
# A linear probe on any torchvision dataset, with a torchvision encoder.
model:
  class_path: torch_unlearn.LinearProbe
  init_args:
    encoder:
      class_path: torch_unlearn.PretrainedEncoder
      init_args: {name: torchvision/resnet18, size: 64}
data:
  train_dataset:
    class_path: torch_unlearn.vision_dataset
    init_args: {name: MNIST, root: datasets, train: true}
  test_dataset:
    class_path: torch_unlearn.vision_dataset
    init_args: {name: MNIST, root: datasets, train: false}
trainer:
  default_root_dir: runs/torchvision
  max_epochs: 1
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        sampler:
          class_path: torch_unlearn.GeneralBBQ
