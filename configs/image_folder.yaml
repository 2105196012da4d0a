# torch-unlearn fit --config configs/image_folder.yaml --data.train_dataset.root=PHOTOS
# A probe with a non-linear head on your own folder, with a subfolder for each class. To erase by person, add
#   --data.train_dataset.subjects=OWNERS.csv   (columns: file, subject)
# The core sizes itself. To fix its size, add --trainer.callbacks.sampler.budget=0.2
model:
  class_path: torch_unlearn.LinearProbe
  init_args:
    encoder:
      class_path: torch_unlearn.PretrainedEncoder
      init_args: {name: timm/resnet18.a1_in1k}
    head:
      class_path: torch_unlearn.RandomFeatures
data:
  train_dataset:
    class_path: torch_unlearn.ImageFolder
    init_args: {root: photos, subjects: null}
trainer:
  default_root_dir: runs/image_folder
  max_epochs: 1
  devices: 1
  callbacks:
    - class_path: torch_unlearn.SelectiveSampling
      init_args:
        sampler:
          class_path: torch_unlearn.GeneralBBQ
