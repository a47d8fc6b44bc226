"""From the tensors of a trainer that has model code of its own, to the model that transformers loads."""
