from .decoding import best_path as best_path
from .decoding import get_lattice as get_lattice
from .decoding import intersect_dense_pruned as intersect_dense_pruned
from .graphs import freeze_graph as freeze_graph
from .graphs import load_graph as load_graph
from .patch import add_arguments as add_arguments
from .patch import install as install
from .patch import uninstall as uninstall
