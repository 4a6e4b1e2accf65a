"""The CTC search and the graph search over sparse frames. `interface.py` says how to call them."""
