"""The paged KV cache and the state of recurrent layers, independent of the device that holds the blocks."""
