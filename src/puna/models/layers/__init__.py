"""The building blocks of a graph: attention, RoPE, Gated DeltaNet, MLP, MoE and the output heads."""
