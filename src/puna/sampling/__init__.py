"""Token sampling: the parameters, the sampler, and its kernels over a row of logits."""
