"""Token ids in, token ids out, over any number of replicas."""
