"""How much of the prefix cache a fleet of model replicas keeps behind each balancer."""
