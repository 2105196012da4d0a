# torch-unlearn fit --config configs/fashion_mnist_cnn.yaml
# A small CNN on a core of Fashion-MNIST. To forget from it, pass the config.yaml that `fit` prints.
model:
  class_path: torch_unlearn.ImageClassifier
  init_args: {num_classes: 10, channels: 1, lr: 0.005, weight_decay: 0.5, flip: true}
data:
  train_dataset:
    class_path: torch_unlearn.vision_dataset
    init_args: {name: FashionMNIST, root: datasets, train: true}
  test_dataset:
    class_path: torch_unlearn.vision_dataset
    init_args: {name: FashionMNIST, root: datasets, train: false}
  batch_size: 64
trainer:
  default_root_dir: runs/fashion_mnist_cnn
  max_epochs: 11
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        sampler:
          class_path: torch_unlearn.GeneralBBQ
