"""`source.map(fn)`: a stage of calls before the batch.

call_loop.py is a thread's time with a shard. It keeps a window.py of calls ahead of the cursor, and
hands answered rows to an ordinary attempt through answered.py. caller.py makes a run's calls on the
event loop, as many at once as limit.py allows.
"""
