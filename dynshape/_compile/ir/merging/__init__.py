"""What merging rules are written in. They turn a repaired graph into one that holds many requests.

A request is cut into *pieces*, one for each position along its batch dim. A *row* of the merged
graph holds one piece or, if dims are *packed*, several end to end: its *segments*. An axis along
which they lie in this way is a *packed axis*.

A value with a packed axis has one entry for each row. A value that differs between pieces but has
no packed axis has one for each segment, and a row has room for a fixed number of those. Either way
the entries lie along the value's batch axis or, if it has none, along a new first axis.
"""
