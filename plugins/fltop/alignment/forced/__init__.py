"""Forced alignment: the times of a known transcript, in time linear in its length.

Where the greedy path spells the transcript, no other path scores higher. `anchors.py` finds those
runs. `gaps.py` passes the frames between them to the graph search, and `aligner.py` reads the words
from the combined path.
"""
