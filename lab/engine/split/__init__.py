"""One model in several processes, on Ray. docs/splitting.md is the manual.

`placement` decides where each rank goes, `ranks` starts them and is the engine's executor, and `rank` is
what runs in each. How a model is cut is in lab/models/part_graph.py. Ray is imported only when it is used.
"""
