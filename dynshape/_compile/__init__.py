"""The compiler: from a model and its settings to a plan, and to the graph of each bucket."""
