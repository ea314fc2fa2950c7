"""The package keeps the shape that docs/architecture.md describes."""

import ast
import re
from collections import Counter
from graphlib import TopologicalSorter

from tests.ranks import ROOT

PACKAGE = "lightning_distpart"
FLOORS = [
    "order errors arguments display",
    "data",
    "distributed",
    "seeding",
    "workers",
    "core",
    "sources graph",
    "loading",
    "audit",
    "trainer previewing",
    "examples demo testing",
]
FLOOR_OF = {name: floor for floor, names in enumerate(FLOORS) for name in names.split()}
FLOOR_OF_LIBRARY = {"torch": 1, "lightning": FLOOR_OF["trainer"], "pytorch_lightning": FLOOR_OF["trainer"]}
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / PACKAGE).rglob("*.py")
}


def imports_of(module):
    """Those for types and those inside functions count too."""
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in FILES else node.module for name in inner)


def floor_of(module):
    package, *inner = module.split(".")
    if package != PACKAGE:
        return FLOOR_OF_LIBRARY.get(package, 0)
    return FLOOR_OF[inner[0]] if inner else len(FLOORS) - 1


def test_imports_point_downwards():
    assert not [(one, other) for one in FILES for other in imports_of(one) if floor_of(other) > floor_of(one)]


def test_there_is_no_import_cycle():
    graph = {module: set(imports_of(module)) & FILES.keys() for module in FILES}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_a_folder_fits_on_a_screen():
    assert not [folder for folder, files in Counter(path.parent for path in FILES.values()).items() if files > 16]


def test_the_call_stack_is_read_only_to_say_where_a_rank_is_stuck():
    inspects = re.compile(r"_getframe|currentframe|walk_stack|inspect\.stack|f_locals")
    readers = {module for module, path in FILES.items() if inspects.search(path.read_text())}
    assert readers <= {f"{PACKAGE}.distributed.diagnosis"}
