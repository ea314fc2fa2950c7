import importlib.util
import os

# Albumentations would ask the network for its newest version when it is imported.
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
os.environ["TOKENIZERS_PARALLELISM"] = "false"

# Only the "ecosystem" extra has all the libraries. With it, one that cannot be imported is a failure and not a skip.
collect_ignore = [] if importlib.util.find_spec("monai") else ["test_compatibility.py"]


def pytest_addoption(parser):
    parser.addoption("--rewrite-table", action="store_true", help="write this run's results to docs/compatibility.md")
