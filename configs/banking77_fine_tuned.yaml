# torch-unlearn fit --config configs/banking77_fine_tuned.yaml
# A transformer, fine-tuned on a core that its frozen copy selects. Run it in a clone: it reads recipes/banking77.py.
# To forget from it, pass the config.yaml that `fit` prints.
model:
  class_path: recipes.banking77.TextClassifier
  init_args: {name: sentence-transformers/all-MiniLM-L6-v2}
data:
  train_dataset:
    class_path: recipes.banking77.Banking77
    init_args: {root: datasets/banking77}
  test_dataset:
    class_path: recipes.banking77.Banking77
    init_args: {root: datasets/banking77, train: false}
  collate_fn:
    class_path: recipes.banking77.PadTexts
    init_args: {name: sentence-transformers/all-MiniLM-L6-v2}
  batch_size: 32
trainer:
  default_root_dir: runs/banking77_fine_tuned
  max_epochs: 4
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        encoder:
          class_path: torch_unlearn.TextEncoder
          init_args: {model: sentence-transformers/all-MiniLM-L6-v2}
