"""Seed nodes split among ranks, with sampled neighbourhoods. It needs no compiled add-on."""

from lightning_distpart.graph.graph import Graph
from lightning_distpart.graph.neighbors import Neighbors
from lightning_distpart.graph.readers import read_reddit
from lightning_distpart.graph.subgraph import Subgraph

__all__ = ["Graph", "Neighbors", "Subgraph", "read_reddit"]
