"""What differs between action spaces: how a network gives Q, V and the policy."""
