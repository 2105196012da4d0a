# torch-unlearn fit --config configs/writers.yaml
# A linear probe on 15% of MNIST's 539 writers. Run it in a clone: it reads recipes/writers.py, and downloads QMNIST.
# Then: torch-unlearn forget runs/writers/lightning_logs/version_0/model.ckpt --subjects 326
model:
  class_path: torch_unlearn.LinearProbe
data:
  train_dataset:
    class_path: recipes.writers.Writers
    init_args: {root: datasets}
  test_dataset:
    class_path: recipes.writers.Writers
    init_args: {root: datasets, train: false}
  subjects: writer
  name: MNIST
trainer:
  default_root_dir: runs/writers
  max_epochs: 1
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        sampler:
          class_path: torch_unlearn.GeneralBBQ
          init_args: {subjects: 0.15}
