# torch-unlearn fit --config configs/existing_project.yaml
# A project's own model and DataModule. Run it in a clone: it reads recipes/existing_project.py, and downloads QMNIST.
# Then, with the checkpoint and the config that `fit` prints:
#   torch-unlearn forget CHECKPOINT --config CONFIG --subjects 326
#   torch-unlearn verify CHECKPOINT --config CONFIG
model:
  class_path: recipes.existing_project.Reader
data:
  class_path: torch_unlearn.UnlearningDataModule.from_datamodule
  init_args:
    own:
      class_path: recipes.existing_project.Digits
      init_args: {root: datasets}
    subjects: writers
trainer:
  default_root_dir: runs/existing_project
  max_epochs: 8
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        sampler:
          class_path: torch_unlearn.GeneralBBQ
          init_args: {budget: 0.1, subjects: 0.2}
