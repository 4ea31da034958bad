"""`folder.read` and `folder.write`, which make one folder hold what another holds.

The two tasks hold a conversation (`messages.py`). All that must outlast a crash is on the disks at
its two ends, so after any restart they simply begin another. `source/` and `destination/` hold the
two parties, whose calls all block, and which know nothing of the runtime.
"""
