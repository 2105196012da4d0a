# torch-unlearn fit --config configs/banking77.yaml
# A probe on a sentence encoder. Run it in a clone: recipes/banking77.py has the dataset, and says where to get it.
# Then: torch-unlearn forget runs/banking77/lightning_logs/version_0/model.ckpt --indices 17
model:
  class_path: torch_unlearn.LinearProbe
  init_args:
    encoder:
      class_path: torch_unlearn.TextEncoder
      init_args: {model: sentence-transformers/all-MiniLM-L6-v2}
data:
  train_dataset:
    class_path: recipes.banking77.Banking77
    init_args: {root: datasets/banking77}
  test_dataset:
    class_path: recipes.banking77.Banking77
    init_args: {root: datasets/banking77, train: false}
  batch_size: 1024
trainer:
  default_root_dir: runs/banking77
  max_epochs: 1
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
