"""Which of our GPU kernels a job uses, and the start-up check that they are right on its cards."""
