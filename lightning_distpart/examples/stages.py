"""Pre-trains the language model on a mixture in two stages, all of it described by a YAML file.

It takes the arguments of ``LightningCLI``, with ``stages.yaml`` as the defaults.
"""

from pathlib import Path

from lightning.pytorch.cli import LightningCLI

from lightning_distpart import PartitionedDataModule
from lightning_distpart.examples.language_model import LanguageModel, write_corpora

if __name__ == "__main__":
    write_corpora()
    LightningCLI(
        LanguageModel,
        PartitionedDataModule,
        parser_kwargs={"fit": {"default_config_files": [str(Path(__file__).with_suffix(".yaml"))]}},
        save_config_kwargs={"overwrite": True},
    )
