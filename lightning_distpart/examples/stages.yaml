seed_everything: 0
model:
  domains: [code, prose]
data:
  global_batch_size: 32
  virtual_devices: 4
  train:
    class_path: lightning_distpart.MultiTask
    init_args:
      mix: sample
      schedule:
        0: {code: 1}
        200: {code: 1, prose: 3}
      tasks:
        code:
          class_path: lightning_distpart.Packed
          init_args:
            max_length: 128
            method: concatenate
            data:
              class_path: lightning_distpart.Stream.from_files
              init_args:
                pattern: runs/corpora/code
                transform: lightning_distpart.examples.language_model.tokenise
                shuffle_buffer: 256
        prose:
          class_path: lightning_distpart.Packed
          init_args:
            max_length: 128
            method: concatenate
            data:
              class_path: lightning_distpart.Stream.from_files
              init_args:
                pattern: runs/corpora/prose
                transform: lightning_distpart.examples.language_model.tokenise
                shuffle_buffer: 256
trainer:
  accelerator: cpu
  devices: 2
  strategy: ddp
  max_steps: 300
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: runs, name: stages}
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {dirpath: runs/stages, filename: last, every_n_train_steps: 20, enable_version_counter: false}
