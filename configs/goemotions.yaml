# torch-unlearn fit --config configs/goemotions.yaml
# Several labels a comment. Run it in a clone: recipes/goemotions.py has the dataset, and says where to get it.
# Then: torch-unlearn forget runs/goemotions/lightning_logs/version_0/model.ckpt --ids eebbqej
model:
  class_path: torch_unlearn.LinearProbe
  init_args:
    num_classes: 28
    task: multilabel
    encoder:
      class_path: torch_unlearn.TextEncoder
      init_args: {model: sentence-transformers/all-MiniLM-L6-v2}
data:
  train_dataset:
    class_path: recipes.goemotions.GoEmotions
    init_args: {root: datasets/goemotions}
  test_dataset:
    class_path: recipes.goemotions.GoEmotions
    init_args: {root: datasets/goemotions, train: false}
  ids: id
  test_ids: id
  batch_size: 1024
trainer:
  default_root_dir: runs/goemotions
  max_epochs: 1
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        sampler:
          class_path: torch_unlearn.GeneralBBQ
          init_args: {budget: 0.25}
