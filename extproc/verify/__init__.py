"""`saltgate verify`: tests any front end for leaks, as two of its tenants.

An audit is made of small experiments. These are its words, from the smallest up:

- A *trial* (trials.py). The *owner* sends a new prompt. Three requests, its *arms*, follow: the owner repeats it, the
  *prober* sends it too, and the prober sends one that nobody has. The owner's repeat is the *control*: unless it hits,
  the prober's miss proves nothing.
- A *probe* is one question, such as "can B hit A's streamed chat on this replica?".
- A *row* of the report answers a probe, from as many trials as it takes (sequential_test.py, judge.py).
- replica_audit.py makes the rows of one replica, and audit.py runs the whole. Start there.
"""
