"""Optimizers, schedules and loss scaling. Keras' optimizers clip and scale wrongly across replicas."""
