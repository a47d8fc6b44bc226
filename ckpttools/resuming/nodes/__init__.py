"""One ckpt on each node of a training: one of them decides, and the others launch as it says."""
