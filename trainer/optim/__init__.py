"""Optimizers, schedules and loss scaling. Keras' own clip and scale wrongly across replicas."""
