"""What rules are written in: facts, the node that a rule sees, the builder and the repairs."""
