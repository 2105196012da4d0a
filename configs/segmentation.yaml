# torch-unlearn fit --config configs/segmentation.yaml
# A network whose targets are masks, on a uniform core. Run it in a clone: it reads recipes/segmentation.py.
# To forget from it, pass the config.yaml that `fit` prints.
model:
  class_path: recipes.segmentation.Segmenter
data:
  train_dataset:
    class_path: recipes.segmentation.noisy_digits
  test_dataset:
    class_path: recipes.segmentation.noisy_digits
    init_args: {train: false}
  name: noisy digits
  batch_size: 16
trainer:
  default_root_dir: runs/segmentation
  max_epochs: 6
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        sampler:
          class_path: torch_unlearn.Uniform
          init_args: {budget: 0.2}
