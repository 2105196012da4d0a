# torch-unlearn fit --config configs/fashion_mnist.yaml
# A linear probe on the built-in encoder. For IDX files that you have, add
#   --data.train_dataset.root=FOLDER --data.test_dataset.root=FOLDER
model:
  class_path: torch_unlearn.LinearProbe
data:
  train_dataset:
    class_path: torch_unlearn.vision_dataset
    init_args: {name: FashionMNIST, root: datasets, train: true}
  test_dataset:
    class_path: torch_unlearn.vision_dataset
    init_args: {name: FashionMNIST, root: datasets, train: false}
trainer:
  default_root_dir: runs/fashion_mnist
  max_epochs: 1
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        sampler:
          class_path: torch_unlearn.GeneralBBQ
