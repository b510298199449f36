"""Model families as declarations, and the code that builds a graph from one and its hyperparameters."""
